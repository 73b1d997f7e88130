// In a file of its own, so that the linker leaves it out of a program that has its own main().

#include <stridemesh/testing/ranks.h>

int main(int argc, char** argv) { return stridemesh::test::run_tests(argc, argv); }
