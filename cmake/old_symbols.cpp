// Built on Debian 12, only these three functions would keep the wheel from RHEL 9 and its like. The
// linker sends their calls here, and so to the versions that those systems have too.

#ifdef __x86_64__
asm(".symver old_hypot, hypot@GLIBC_2.2.5");
asm(".symver old_hypotf, hypotf@GLIBC_2.2.5");
#else
asm(".symver old_hypot, hypot@GLIBC_2.17");
asm(".symver old_hypotf, hypotf@GLIBC_2.17");
#endif
// condition_variable::wait(). The newer one differs only in that its thread can be cancelled.
asm(".symver old_wait, _ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE@GLIBCXX_3.4.11");

extern "C" {

double old_hypot(double x, double y);
float old_hypotf(float x, float y);
void old_wait(void* condition, void* lock);

#pragma GCC visibility push(hidden)
double __wrap_hypot(double x, double y) { return old_hypot(x, y); }
float __wrap_hypotf(float x, float y) { return old_hypotf(x, y); }
void __wrap__ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE(void* condition, void* lock) {
  old_wait(condition, lock);
}
#pragma GCC visibility pop
}
