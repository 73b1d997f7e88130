#pragma once

// on_ranks() and its kin. dist_tests also takes --device=custom, for the test device.

#include <stridemesh/testing/ranks.h>
