#pragma once

#include <stridemesh/kernels/index_plan.h>

namespace stridemesh::detail::cpu {

void get_rows(const IndexPlan& plan);
void put_rows(const IndexPlan& plan);
/// Adds in the order of the keys.
void add_rows(const IndexPlan& plan, DType dtype);

}  // namespace stridemesh::detail::cpu
