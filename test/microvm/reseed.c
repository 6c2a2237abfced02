// Has the kernel reseed its generator now, so that its own timer does not do so soon.
#include <fcntl.h>
#include <sys/ioctl.h>

#define RNDRESEEDCRNG 0x5207

int main(void) { return ioctl(open("/dev/urandom", O_WRONLY), RNDRESEEDCRNG) != 0; }
