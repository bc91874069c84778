/* What `tutti` and the libraries that it preloads tell each other.
 *
 * The launcher leaves an empty memfd open in its process, which then becomes the command. Whichever
 * descendant comes to use Tutti, or says why it does not, writes a note there. */
#ifndef TUTTI_UTILS_LAUNCHER_H
#define TUTTI_UTILS_LAUNCHER_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Holds the memfd's path, /proc/PID/fd/N. */
#define TUTTI_LAUNCHER_VARIABLE  "TUTTI_LAUNCHER"
#define TUTTI_LAUNCHER_MEMFD     "tutti-launcher"
#define TUTTI_SUMMARY_VARIABLE   "TUTTI_LAUNCHER_SUMMARY"
#define TUTTI_HOST_ONLY_VARIABLE "TUTTI_LAUNCHER_HOST_ONLY"
#define TUTTI_NOTHING_SERVED     "tutti: nothing was served: "

static inline bool tutti_launcher_wants_summary(void)
{
    return getenv(TUTTI_SUMMARY_VARIABLE);
}

/* Of a job's ranks, only the first says what holds for all. */
static inline bool tutti_launcher_speaks(void)
{
    static const char *const names[] = {"RANK", "LOCAL_RANK", "PMIX_RANK", "PMI_RANK",
                                        "SLURM_PROCID"};
    for (size_t i = 0; i < sizeof(names) / sizeof(*names); i++) {
        const char *rank = getenv(names[i]);
        if (rank)
            return strcmp(rank, "0") == 0;
    }
    return true;
}

/* NULL without a launcher, or if the command has since used that descriptor for something else. */
static inline const char *tutti_launcher_memfd(void)
{
    static const char name[]               = "/memfd:" TUTTI_LAUNCHER_MEMFD;
    const char       *path                 = getenv(TUTTI_LAUNCHER_VARIABLE);
    char              target[sizeof(name)] = "";
    return path && readlink(path, target, sizeof(target) - 1) > 0 && strcmp(target, name) == 0
               ? path
               : NULL;
}

static inline long tutti_launcher_pid(void)
{
    const char *path = tutti_launcher_memfd();
    return path ? strtol(path + strcspn(path, "123456789"), NULL, 10) : -1;
}

/* The note is the file's length. */
static inline bool tutti_launcher_note(void)
{
    const char *path = tutti_launcher_memfd();
    return path && truncate(path, 1) == 0;
}

static inline bool tutti_launcher_lacks_note(void)
{
    const char *path = tutti_launcher_memfd();
    struct stat file;
    return path && stat(path, &file) == 0 && file.st_size == 0;
}

#endif
