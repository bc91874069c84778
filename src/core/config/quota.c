/* Reads the quota from the control groups' files, of version 2 or 1. */
#include "core/config/quota.h"

#include <limits.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The file's first two numbers. What is not a number, such as "max", counts as 0. */
static void quota_read(const char *root, const char *group, const char *name, double numbers[2])
{
    char path[PATH_MAX], line[64] = "", *rest;
    snprintf(path, sizeof(path), "/sys/fs/cgroup%s%.4000s/%s", root, group, name);
    FILE *file = fopen(path, "re");
    if (file && !fgets(line, sizeof(line), file))
        line[0] = '\0';
    if (file)
        fclose(file);
    numbers[0] = strtod(line, &rest);
    numbers[1] = strtod(rest, NULL);
}

static double quota_of(const char *group, bool version_2)
{
    double quota[2], period[2];
    quota_read(version_2 ? "" : "/cpu", group, version_2 ? "cpu.max" : "cpu.cfs_quota_us", quota);
    if (!version_2) {
        quota_read("/cpu", group, "cpu.cfs_period_us", period);
        quota[1] = period[0];
    }
    return quota[0] > 0 && quota[1] > 0 ? quota[0] / quota[1] : INFINITY;
}

double tutti_cpu_quota(void)
{
    FILE  *groups = fopen("/proc/self/cgroup", "re");
    double cores  = INFINITY;
    char   line[PATH_MAX];

    while (groups && fgets(line, sizeof(line), groups)) {
        const bool version_2 = strncmp(line, "0::", 3) == 0;
        char      *group     = strchr(line, '/');
        if (!group ||
            !(version_2 || strstr(line, ":cpu:") || strstr(line, ":cpu,") || strstr(line, ",cpu:")))
            continue;
        for (char *end = strchrnul(group, '\n'); end; end = strrchr(group, '/')) {
            *end  = '\0';
            cores = fmin(cores, quota_of(group, version_2));
        }
    }
    if (groups)
        fclose(groups);
    return cores;
}
