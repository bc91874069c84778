/* tutti: sets the variables that put a command on Tutti, and then becomes that command. */
#include "utils/launcher.h"

#include <errno.h>
#include <error.h>
#include <fcntl.h>
#include <getopt.h>
#include <libgen.h>
#include <limits.h>
#include <sys/mman.h>

/* As env has them. */
enum { EXIT_LAUNCHER = 125, EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127 };

/* Above the descriptors that shell scripts and MPI's launchers number themselves. */
#define NOTE_LOWEST_FD 200

static const char usage[] =
    "Usage: tutti [OPTION]... COMMAND [ARGUMENT]...\n"
    "Runs an unmodified MPI, PyTorch or NCCL program on Tutti's collectives.\n"
    "\n"
    "Options:\n"
    "  -s, --summary    at the end, print what was served, what was not and why, and the times\n"
    "      --host-only  the MPI program passes no GPU memory, so serve it beside any GPU runtime\n"
    "  -h, --help       print this text\n"
    "  -V, --version    print the version\n"
    "\n"
    "Examples:\n"
    "  mpirun -n 4 tutti ./program\n"
    "  srun -n 4 tutti python script.py\n"
    "  tutti torchrun --nproc-per-node 4 train.py\n";

static void set_variable(const char *name, const char *value)
{
    if (setenv(name, value, true))
        error(EXIT_LAUNCHER, errno, "cannot set %s", name);
}

/* The folder of the libraries: that of the installed tree, or of the build tree. */
static char *find_libraries(void)
{
    static const char *const ways[] = {TUTTI_BIN_TO_LIB, "../lib"};
    char                     self[PATH_MAX], path[2 * PATH_MAX];

    if (!realpath("/proc/self/exe", self))
        error(EXIT_LAUNCHER, errno, "cannot find its own file in /proc");
    const char *bin = dirname(self);
    for (int i = 0; i < 2; i++) {
        snprintf(path, sizeof(path), "%s/%s/tutti/libtutti_preload.so", bin, ways[i]);
        if (access(path, R_OK) == 0)
            return realpath(dirname(dirname(path)), NULL);
    }
    error(EXIT_LAUNCHER, errno, "%s", path);
    return NULL;
}

/* Ours come last, so that a profiling tool or a sanitizer that the user preloads keeps its place.
 */
static void preload(const char *folder, const char *name)
{
    const char *earlier = getenv("LD_PRELOAD");
    char       *path, *list;

    if (asprintf(&path, "%s/%s", folder, name) < 0 ||
        asprintf(&list, "%s%s%s", earlier ? earlier : "", earlier ? ":" : "", path) < 0)
        error(EXIT_LAUNCHER, errno, "cannot set LD_PRELOAD");
    else if (access(path, F_OK) == 0 && !(earlier && strstr(earlier, path)))
        set_variable("LD_PRELOAD", list);
}

/* Without the memfd, the command only loses the line that nothing was served. */
static void open_note(void)
{
    char      path[64];
    const int memfd = memfd_create(TUTTI_LAUNCHER_MEMFD, MFD_CLOEXEC);
    snprintf(path, sizeof(path), "/proc/%d/fd/%d", getpid(), fcntl(memfd, F_DUPFD, NOTE_LOWEST_FD));
    set_variable(TUTTI_LAUNCHER_VARIABLE, path);
}

/* These pass our variables to the ranks of their own machine alone, and the job would hang. */
static void refuse_mpirun(const char *command)
{
    static const char *const launchers[] = {"mpirun", "mpiexec", "orterun", "prterun"};
    const char              *slash       = strrchr(command, '/');
    const char              *name        = slash ? slash + 1 : command;
    for (int i = 0; i < 4; i++) {
        const size_t length = strlen(launchers[i]);
        if (strncmp(name, launchers[i], length) == 0 && (!name[length] || name[length] == '.'))
            error(EXIT_LAUNCHER, 0, "it goes after %s and its options: %s -n 4 tutti ./program",
                  name, name);
    }
}

int main(int argc, char **argv)
{
    static const struct option options[] = {{"summary", no_argument, NULL, 's'},
                                            {"host-only", no_argument, NULL, 'H'},
                                            {"help", no_argument, NULL, 'h'},
                                            {"version", no_argument, NULL, 'V'},
                                            {0}};
    argv[0] = program_invocation_name = program_invocation_short_name;
    for (int option; (option = getopt_long(argc, argv, "+shV", options, NULL)) != -1;) {
        if (option == '?')
            return EXIT_LAUNCHER;
        if (option == 'h' || option == 'V')
            return fputs(option == 'h' ? usage : PACKAGE_STRING "\n", stdout) < 0;
        set_variable(option == 's' ? TUTTI_SUMMARY_VARIABLE : TUTTI_HOST_ONLY_VARIABLE, "y");
    }
    if (optind == argc)
        error(EXIT_LAUNCHER, 0, "it needs a command, as in: mpirun -n 4 tutti ./program");
    refuse_mpirun(argv[optind]);

    const char *folder = find_libraries();
    if (!folder || strpbrk(folder, " :"))
        error(EXIT_LAUNCHER, 0, "LD_PRELOAD cannot hold a path with a space or a colon: %s",
              folder);
    preload(folder, "libucc.so.1");
    preload(folder, "tutti/libtutti_preload.so");
    preload(folder, "tutti/libnccl.so.2");
    /* What we leave to Open MPI must not come back through its UCC component. */
    set_variable("OMPI_MCA_coll_ucc_enable", "0");
    open_note();

    execvp(argv[optind], argv + optind);
    error(errno == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN, errno, "%s", argv[optind]);
}
