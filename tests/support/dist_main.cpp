#include "support/ranks.h"
#include "support/test_device.h"

int main(int argc, char** argv) {
  return stridemesh::test::run_tests(argc, argv, [] { return stridemesh::test::test_device(); });
}
