#pragma once

#include "measure.h"

namespace stridemesh::bench {

std::string full_name(const Case& c);

/// Prints each score, then each goal and whether the cases that ran meet it.
void print_report(DeviceType device, const std::vector<Result>& results);

}  // namespace stridemesh::bench
