// Says how it was started. As a workload it says so in a file, which "probe workload" prints.
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
  char text[4096];
  if (argc == 2 && strcmp(argv[1], "workload") == 0) {
    FILE *report = fopen("/tmp/report", "r");
    return !report || !fgets(text, sizeof text, report) || fputs(text, stdout) < 0;
  }
  FILE *out = argc == 1 ? stdout : fopen("/tmp/draft", "w");
  gid_t groups[8];
  fprintf(out, "%d:%d groups", getuid(), getgid());
  for (int at = 0, count = getgroups(8, groups); at < count; at++) fprintf(out, " %d", groups[at]);
  fprintf(out, " in %s, HOME=%s MODE=%s,", getcwd(text, sizeof text), getenv("HOME"), getenv("MODE"));
  gethostname(text, sizeof text);
  fprintf(out, " %s host,", gethostbyname(text) ? "known" : "unknown");
  for (int at = 1; at < argc; at++) fprintf(out, " [%s]", argv[at]);
  fclose(out);
  if (argc > 1 && rename("/tmp/draft", "/tmp/report") == 0) pause();
  return 0;
}
