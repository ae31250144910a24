/* A pod's first process. With a shared process namespace it inherits orphans, so it reaps. */
#include <signal.h>
#include <unistd.h>

static void leave(int number) { _exit(0); }

int main(void) {
  signal(SIGCHLD, SIG_IGN);
  signal(SIGINT, leave);
  signal(SIGTERM, leave);
  for (;;) pause();
}
