/* One rank of a job whose out-of-band allgather goes through files, so that it needs no network.
 *
 *   rank DIRECTORY RANK SIZE context|team COUNT
 *
 * The fourth word says what gets the allgather. The job is an alltoall of COUNT ints for each pair.
 * The exit status is 0 if that was right, 1 if it was wrong, and 2 if the library failed. */
#include <ucc/api/ucc.h>

#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *directory;
static unsigned    rank, size, round_number;
static char       *gathered;
static size_t      gathered_bytes;

static void must(ucc_status_t status)
{
    if (status < 0) {
        printf("rank %u: %s\n", rank, ucc_status_string(status));
        exit(2);
    }
}

static int open_part(unsigned of, int flags)
{
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "%s/%u.%u", directory, round_number, of);
    return open(path, flags, 0600);
}

static ucc_status_t files_allgather(void *mine, void *all, size_t bytes, void *info, void **request)
{
    round_number++;
    gathered       = all;
    gathered_bytes = bytes;
    *request       = info;
    const int  fd  = open_part(rank, O_WRONLY | O_CREAT);
    const bool ok  = write(fd, mine, bytes) == (ssize_t)bytes;
    close(fd);
    return ok ? UCC_OK : UCC_ERR_NO_RESOURCE;
}

static ucc_status_t files_test(void *request)
{
    (void)request;
    for (unsigned of = 0; of < size; of++) {
        const int     fd    = open_part(of, O_RDONLY);
        const ssize_t bytes = read(fd, gathered + of * gathered_bytes, gathered_bytes);
        close(fd);
        if (bytes != (ssize_t)gathered_bytes) {
            usleep(2000);
            return UCC_INPROGRESS;
        }
    }
    return UCC_OK;
}

static ucc_status_t files_free(void *request)
{
    (void)request;
    return UCC_OK;
}

static void run(ucc_context_h context, ucc_team_h team, ucc_coll_args_t args)
{
    ucc_coll_req_h request;
    must(ucc_collective_init(&args, &request, team));
    must(ucc_collective_post(request));
    while (ucc_collective_test(request) == UCC_INPROGRESS)
        ucc_context_progress(context);
    must(ucc_collective_test(request));
    must(ucc_collective_finalize(request));
}

static bool alltoall_is_right(ucc_context_h context, ucc_team_h team, size_t count)
{
    const size_t total = count * size;
    unsigned    *src = calloc(2 * total, sizeof(*src)), *dst = src + total;
    bool         right = true;
    for (size_t i = 0; i < total; i++)
        src[i] = (unsigned)(i * size + rank);
    run(context, team,
        (ucc_coll_args_t){.coll_type = UCC_COLL_TYPE_ALLTOALL,
                          .src.info  = {src, total, UCC_DT_UINT32, UCC_MEMORY_TYPE_HOST},
                          .dst.info  = {dst, total, UCC_DT_UINT32, UCC_MEMORY_TYPE_HOST}});
    for (size_t i = 0; i < total; i++)
        right &= dst[i] == (rank * count + i % count) * size + i / count;
    free(src);
    return right;
}

int main(int argc, char **argv)
{
    if (argc != 6)
        return 3;
    directory = argv[1];
    rank      = (unsigned)strtoul(argv[2], NULL, 10);
    size      = (unsigned)strtoul(argv[3], NULL, 10);

    const bool                 early = strcmp(argv[4], "context") == 0;
    const ucc_oob_coll_t       oob   = {files_allgather, files_test, files_free, &rank, size, rank};
    const ucc_lib_params_t     lib_params     = {0};
    const ucc_context_params_t context_params = {.mask = early ? UCC_CONTEXT_PARAM_FIELD_OOB : 0,
                                                 .oob  = oob};
    const ucc_team_params_t    team_params    = {.mask      = early ? UCC_TEAM_PARAM_FIELD_TEAM_SIZE
                                                                    : UCC_TEAM_PARAM_FIELD_OOB,
                                                 .team_size = size,
                                                 .oob       = oob};
    ucc_lib_config_h           lib_config;
    ucc_lib_h                  lib;
    ucc_context_config_h       config;
    ucc_context_h              context;
    ucc_team_h                 team;
    ucc_status_t               status;

    must(ucc_lib_config_read(NULL, NULL, &lib_config));
    must(ucc_init(&lib_params, lib_config, &lib));
    must(ucc_context_config_read(lib, NULL, &config));
    must(ucc_context_create(lib, &context_params, config, &context));
    must(ucc_team_create_post(&context, 1, &team_params, &team));
    while ((status = ucc_team_create_test(team)) == UCC_INPROGRESS)
        continue;
    must(status);
    const bool right = alltoall_is_right(context, team, strtoul(argv[5], NULL, 10));
    run(context, team, (ucc_coll_args_t){.coll_type = UCC_COLL_TYPE_BARRIER});
    must(ucc_team_destroy(team));
    must(ucc_context_destroy(context));
    ucc_context_config_release(config);
    ucc_lib_config_release(lib_config);
    must(ucc_finalize(lib));
    return !right;
}
