/* How many threads to use, until the program says. */
#define _GNU_SOURCE
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Where /proc and /sys are. */
#ifndef MODEL_ROOT
#define MODEL_ROOT ""
#endif

enum { MOST_PATH = 4096 };

/* A count of 0 or less stands for no limit. */
static long least(long a, long b) { return a < 1 || (b > 0 && b < a) ? b : a; }

static long from_environment(const char *name) {
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 10) : 0;
}

/* Read up to two numbers from a file of a control group. */
static void read_numbers(const char *hierarchy, const char *group, const char *name, long *first, long *second) {
    char path[MOST_PATH];
    int fits = snprintf(path, sizeof path, MODEL_ROOT "/sys/fs/cgroup%s%s/%s", hierarchy, group, name) < MOST_PATH;
    FILE *file = fits ? fopen(path, "re") : NULL;
    if (!file) return;
    if (fscanf(file, "%ld %ld", first, second) < 1) *first = 0;
    fclose(file);
}

/* The tightest quota of a control group and those above it, in whole cores. This cuts up the name. */
static long quota_of(char *group, int is_version_2) {
    long cores = 0;
    for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
        long quota = 0, period = 0, unused;
        *end = 0;
        if (is_version_2) {
            read_numbers("", group, "cpu.max", &quota, &period);
        } else {
            read_numbers("/cpu", group, "cpu.cfs_quota_us", &quota, &unused);
            read_numbers("/cpu", group, "cpu.cfs_period_us", &period, &unused);
        }
        if (quota > 0 && period > 0) cores = least(cores, (quota - 1) / period + 1);
    }
    return cores;
}

static int lists_cpu(char *controllers) {
    for (char *name; (name = strsep(&controllers, ","));)
        if (!strcmp(name, "cpu")) return 1;
    return 0;
}

/* The CPU quota of the process's container in whole cores, or 0 if it has none. */
long model_cpu_quota(void) {
    FILE *file = fopen(MODEL_ROOT "/proc/self/cgroup", "re");
    if (!file) return 0;
    long cores = 0;
    for (char line[MOST_PATH]; fgets(line, sizeof line, file);) {
        line[strcspn(line, "\n")] = 0;
        char *group = line;
        strsep(&group, ":");
        char *controllers = strsep(&group, ":");
        if (!group) continue;
        int is_version_2 = !*controllers;
        if (is_version_2 || lists_cpu(controllers)) cores = least(cores, quota_of(group, is_version_2));
    }
    fclose(file);
    return cores;
}

int model_default_threads(void) {
    long count = from_environment("ANABRANCH_THREADS");
    if (count < 1) {
        count = sysconf(_SC_NPROCESSORS_ONLN);
#if defined(__linux__)
        cpu_set_t cores;
        if (!sched_getaffinity(0, sizeof cores, &cores)) count = CPU_COUNT(&cores);
#endif
        count = least(least(count, model_cpu_quota()), from_environment("OMP_NUM_THREADS"));
    }
    return count < INT_MAX ? count : INT_MAX;
}
