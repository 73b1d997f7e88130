#pragma once

// The kit for tests of several ranks; link stridemesh::testing. Its namespace is stridemesh::test,
// since one named `testing` would hide GoogleTest's.

#include <stridemesh/testing/matchers.h>
#include <stridemesh/testing/ranks.h>
