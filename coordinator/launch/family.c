#include "coordinator/launch/family.h"

#include <dirent.h>
#include <signal.h>
#include <stdlib.h>

#include "common/arena.h"
#include "common/clock.h"
#include "common/macros.h"
#include "coordinator/launch/process.h"
#include "coordinator/plan/lists.h"

/* Every worker has this thread from when it joins until its job ends. */
#define WORKER_THREAD "rumor-control"

/* More than a log grows by, and less than the slowest disk takes, while a launcher waits. */
enum { MUCH_BYTES = 1 << 20 };

typedef struct relative {
    rumor_process process;
    uint32_t rank;                 /* RUMOR_NONE for a stranger */
    const struct relative *parent; /* NULL where that is no relative */
    struct relative *next;         /* of its rank */
    bool is_shell;
    bool is_worker;
    bool was_asked;
    bool has_ended;
    uint64_t written_bytes;
} relative;

struct rumor_families {
    rumor_arena arena;
    relative *all; /* the machine's processes, by id */
    size_t count;
    relative **by_rank;
    uint32_t ranks;
    int64_t wrote_ms;
    int64_t synced_ms;
};

static int by_id(const void *left, const void *right)
{
    pid_t first = ((const relative *)left)->process.pid;
    pid_t second = ((const relative *)right)->process.pid;
    return (first > second) - (first < second);
}

static bool list_processes(rumor_families *families)
{
    DIR *folder = opendir("/proc");
    bool fits = folder != NULL;
    for (const struct dirent *entry; fits && (entry = readdir(folder));) {
        rumor_process process;
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid <= 0 || !rumor_process_read(pid, &process)) {
            continue;
        }
        relative *added =
            rumor_append(&families->arena, &families->all, &families->count, sizeof *added);
        fits = added != NULL;
        if (fits) {
            *added = (relative){.process = process, .rank = RUMOR_NONE};
        }
    }
    if (folder) {
        closedir(folder);
    }
    if (!fits || families->count == 0) {
        return false;
    }
    qsort(families->all, families->count, sizeof *families->all, by_id);
    return true;
}

static const relative *parent_of(const rumor_families *families, const relative *child)
{
    const relative key = {.process.pid = child->process.parent};
    return bsearch(&key, families->all, families->count, sizeof key, by_id);
}

static void adopt(rumor_families *families, relative *member, uint32_t rank)
{
    pid_t pid = member->process.pid;
    member->rank = rank;
    member->is_shell = rumor_process_is_shell(pid);
    member->is_worker = rumor_process_has_thread(pid, WORKER_THREAD);
    member->written_bytes = rumor_process_written_bytes(pid);
    member->next = families->by_rank[rank];
    families->by_rank[rank] = member;
}

static void sort_into_ranks(rumor_families *families, const pid_t *groups)
{
    relative *end = families->all + families->count;
    for (relative *member = families->all; member < end; member++) {
        for (uint32_t rank = 0; rank < families->ranks; rank++) {
            if (groups[rank] > 0 && member->process.group == groups[rank]) {
                adopt(families, member, rank);
            }
        }
    }
    /* Some, such as `timeout`, start a group of their own. */
    for (bool has_grown = true; has_grown;) {
        has_grown = false;
        for (relative *member = families->all; member < end; member++) {
            const relative *parent = parent_of(families, member);
            member->parent = parent && parent->rank != RUMOR_NONE ? parent : NULL;
            if (member->parent && member->rank == RUMOR_NONE) {
                adopt(families, member, parent->rank);
                has_grown = true;
            }
        }
    }
}

rumor_families *rumor_families_find(const pid_t *groups, uint32_t ranks)
{
    rumor_families *families = calloc(1, sizeof *families);
    if (!families) {
        return NULL;
    }
    families->ranks = ranks;
    families->by_rank = RUMOR_NEW(&families->arena, relative *, ranks);
    if (!families->by_rank || !list_processes(families)) {
        rumor_families_free(families);
        return NULL;
    }
    sort_into_ranks(families, groups);
    families->wrote_ms = families->synced_ms = rumor_now_ms();
    return families;
}

void rumor_families_free(rumor_families *families)
{
    if (families) {
        rumor_arena_free(&families->arena);
        free(families);
    }
}

static void look_at(rumor_families *families, relative *member)
{
    member->has_ended = member->has_ended || !rumor_process_is_alive(&member->process);
    if (member->has_ended) {
        return;
    }
    uint64_t written_bytes = rumor_process_written_bytes(member->process.pid);
    if (written_bytes >= member->written_bytes + MUCH_BYTES) {
        member->written_bytes = written_bytes;
        families->wrote_ms = rumor_now_ms();
    } else if (rumor_process_waits_for_disk(member->process.pid)) {
        families->synced_ms = rumor_now_ms();
    }
}

static bool has_its_turn(const relative *member, bool worker_runs)
{
    if (worker_runs) {
        return member->is_worker;
    }
    for (const relative *above = member->parent; above; above = above->parent) {
        if (!above->has_ended && !above->is_shell) {
            return false;
        }
    }
    return true;
}

void rumor_families_follow(rumor_families *families, bool stopping)
{
    for (uint32_t rank = 0; rank < families->ranks; rank++) {
        bool worker_runs = false;
        for (relative *member = families->by_rank[rank]; member; member = member->next) {
            look_at(families, member);
            worker_runs |= member->is_worker && !member->has_ended;
        }
        for (relative *member = families->by_rank[rank]; stopping && member;
             member = member->next) {
            if (!member->has_ended && !member->was_asked && has_its_turn(member, worker_runs)) {
                member->was_asked = true;
                kill(member->process.pid, SIGTERM);
                kill(member->process.pid, SIGCONT);
            }
        }
    }
}

bool rumor_families_has(const rumor_families *families, uint32_t rank)
{
    const relative *member = families->by_rank[rank];
    while (member && member->has_ended) {
        member = member->next;
    }
    return member != NULL;
}

int64_t rumor_families_active_ms(const rumor_families *families, int64_t longest_sync_ms)
{
    int64_t synced_ms = RUMOR_MIN(families->synced_ms, families->wrote_ms + longest_sync_ms);
    return RUMOR_MAX(families->wrote_ms, synced_ms);
}

void rumor_families_kill(const rumor_families *families, uint32_t rank)
{
    for (const relative *member = families->by_rank[rank]; member; member = member->next) {
        if (!member->has_ended && rumor_process_is_alive(&member->process)) {
            kill(member->process.pid, SIGKILL);
        }
    }
}
