/* Clearing up after a test. */
#ifndef RUMOR_TESTS_UNIT_FOLDERS_H
#define RUMOR_TESTS_UNIT_FOLDERS_H

#include <ftw.h>
#include <stdio.h>

static inline int remove_entry(const char *path, const struct stat *about, int kind,
                               struct FTW *walk)
{
    (void)about, (void)kind, (void)walk;
    return remove(path);
}

/* A folder and what it holds, following no links. 0 if it is gone. */
static inline int remove_tree(const char *path)
{
    enum { OPEN_FOLDERS = 16 };
    return nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS);
}

#endif
