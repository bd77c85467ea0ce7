/* What `rumor export` has a worker do, since only a worker reads checkpoints. */
#ifndef RUMOR_WORKER_RUNTIME_EXPORTING_H
#define RUMOR_WORKER_RUNTIME_EXPORTING_H

/* The words after "--export": CHECKPOINT FILE, and then any of "--force", "--partial" and
 * "--tie" with its value. Returns the exit status. */
int rumor_exporting_main(int count, char **words);

#endif
