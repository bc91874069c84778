/* The line that says why a command under `tutti` has had nothing served. */
#ifndef TUTTI_MPI_NOTICE_H
#define TUTTI_MPI_NOTICE_H

/* Prints the line now. Of a job's ranks, only the first does. */
__attribute__((format(printf, 1, 2))) void notice_give(const char *format, ...);

/* Sets the reason that the line gives if it turns out to be due at the exit. */
void notice_suspect(const char *reason);

#endif
