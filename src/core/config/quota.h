/* The CPU quota of the process's control group. */
#ifndef TUTTI_CORE_QUOTA_H
#define TUTTI_CORE_QUOTA_H

/* In cores: the tightest of the group's and its parents'. INFINITY if there is none. */
double tutti_cpu_quota(void);

#endif
