#include "tests/unit/db/folder.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/files.h"
#include "tests/unit/folders.h"

int make_folder(void **state)
{
    char folder[] = "/tmp/rumor-db-XXXXXX";
    return mkdtemp(folder) && asprintf((char **)state, "%s/rumor.db", folder) > 0 ? 0 : -1;
}

int remove_folder(void **state)
{
    char *path = *state;
    *strrchr(path, '/') = '\0';
    int status = remove_tree(path);
    free(path);
    return status;
}
