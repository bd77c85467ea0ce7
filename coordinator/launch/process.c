#include "coordinator/launch/process.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/files.h"
#include "common/macros.h"

enum { PATH_BYTES = 64, MOST_FILE_BYTES = 4096, MOST_COUNTS_BYTES = 64 << 10 };

/* The fields of a `stat` file that follow the name, as proc(5) orders them. */
enum { STATE, PARENT, GROUP, THREADS = 17, BIRTH = 19, FIELDS };

typedef struct {
    char *text;
    const char *name;
    const char *fields[FIELDS];
} stat_file;

/* The caller frees `text` either way. */
static bool read_stat(const char *path, stat_file *out)
{
    size_t size;
    *out = (stat_file){0};
    if (rumor_file_read(path, MOST_FILE_BYTES, &out->text, &size, NULL) != RUMOR_OK) {
        return false;
    }
    /* The name may hold spaces and brackets. */
    const char *opening = strchr(out->text, '(');
    char *rest = strrchr(out->text, ')');
    if (!opening || !rest || !rest[1]) {
        return false;
    }
    out->name = opening + 1;
    *rest = '\0';
    rest += 2;
    for (size_t i = 0; i < FIELDS; i++) {
        out->fields[i] = strsep(&rest, " ");
    }
    return out->fields[BIRTH] != NULL;
}

bool rumor_process_read(pid_t pid, rumor_process *out)
{
    char path[PATH_BYTES];
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    stat_file stat;
    bool runs = read_stat(path, &stat) &&
                (*stat.fields[STATE] != 'Z' || strtol(stat.fields[THREADS], NULL, 10) > 1);
    if (runs) {
        *out = (rumor_process){pid, (pid_t)strtol(stat.fields[PARENT], NULL, 10),
                               (pid_t)strtol(stat.fields[GROUP], NULL, 10),
                               strtoull(stat.fields[BIRTH], NULL, 10)};
    }
    free(stat.text);
    return runs;
}

bool rumor_process_is_alive(const rumor_process *process)
{
    rumor_process now;
    return rumor_process_read(process->pid, &now) && now.birth == process->birth;
}

bool rumor_process_is_shell(pid_t pid)
{
    static const char *const shells[] = {"sh",   "ash",  "bash", "busybox", "csh",
                                         "dash", "fish", "ksh",  "tcsh",    "zsh"};
    char path[PATH_BYTES];
    char program[PATH_MAX] = "";
    snprintf(path, sizeof path, "/proc/%d/exe", pid);
    if (readlink(path, program, sizeof program - 1) < 0) {
        return false;
    }
    for (size_t i = 0; i < RUMOR_COUNT(shells); i++) {
        if (strcmp(basename(program), shells[i]) == 0) {
            return true;
        }
    }
    return false;
}

/* Whether a thread has that name, or else that state. */
static bool find_thread(pid_t pid, const char *name, char state)
{
    char pattern[PATH_BYTES];
    snprintf(pattern, sizeof pattern, "/proc/%d/task/*/stat", pid);
    glob_t threads = {0};
    glob(pattern, GLOB_NOSORT, NULL, &threads);
    bool found = false;
    for (size_t i = 0; !found && i < threads.gl_pathc; i++) {
        stat_file stat;
        found = read_stat(threads.gl_pathv[i], &stat) &&
                (name ? strcmp(stat.name, name) == 0 : *stat.fields[STATE] == state);
        free(stat.text);
    }
    globfree(&threads);
    return found;
}

bool rumor_process_has_thread(pid_t pid, const char *name)
{
    return find_thread(pid, name, 0);
}

bool rumor_process_waits_for_disk(pid_t pid)
{
    return find_thread(pid, NULL, 'D');
}

/* 0 when the file lacks it. */
static uint64_t read_count(const char *path, const char *label)
{
    char *text = NULL;
    size_t size;
    if (rumor_file_read(path, MOST_COUNTS_BYTES, &text, &size, NULL) != RUMOR_OK) {
        return 0;
    }
    const char *line = strstr(text, label);
    uint64_t count = line ? strtoull(line + strlen(label), NULL, 10) : 0;
    free(text);
    return count;
}

uint64_t rumor_process_written_bytes(pid_t pid)
{
    char path[PATH_BYTES];
    snprintf(path, sizeof path, "/proc/%d/io", pid);
    return read_count(path, "wchar:");
}

uint64_t rumor_process_count_oom_kills(void)
{
    return read_count("/proc/vmstat", "\noom_kill ");
}
