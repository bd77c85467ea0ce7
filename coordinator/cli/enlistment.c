#include "coordinator/cli/enlistment.h"

#include <curl/curl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/macros.h"
#include "coordinator/cli/errand.h"
#include "coordinator/cli/remote.h"
#include "coordinator/cli/worker_path.h"

enum {
    /* As long as a worker tries to reach its coordinator. */
    PATIENCE_MS = 10 * 60 * 1000,
    /* Once every worker has ended well, all that is left to hear is how the job did. */
    LAST_NEWS_MS = 10000,
    RETRY_MS = 1000,
    FAREWELL_MS = 2000,
    EAGER_TICK_MS = 10,
    SIGNAL_STATUS_BASE = 128,
    HOST_SIZE = 256,
};

typedef enum {
    VACANT,
    HELD,
    OUSTED,  /* its rank is gone or another's, and its worker will be told so */
    RETIRED, /* its worker is not restarted again */
} tenure;

typedef struct {
    const rumor_enlistment *options;
    rumor_arena *arena;
    rumor_crew crew;
    tenure tenures[RUMOR_MAX_LOCAL_WORKERS];
    /* It had ended before the call, so the answer tells whether it ended with the job. */
    bool is_up_for_judgment[RUMOR_MAX_LOCAL_WORKERS];

    rumor_errand errand;
    uint64_t launcher_id;
    const char *job_id;
    int64_t next_call_ms;
    int64_t heard_ms;
    rumor_error trouble; /* of the latest call */
    rumor_arena job_arena;
    Rumor__V1__Job *job; /* NULL until the first answer */

    char master_address[HOST_SIZE];
    bool has_said_full;
    const rumor_slot *failed; /* the first that was retired for failing */
} enlistment;

static uint32_t count_in(const enlistment *e, tenure state)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < e->options->workers; i++) {
        count += e->tenures[i] == state;
    }
    return count;
}

static bool has_rank(const enlistment *e, uint32_t local_rank)
{
    return e->tenures[local_rank] == HELD || e->tenures[local_rank] == OUSTED;
}

static bool lists(const uint32_t *ranks, size_t count, uint32_t rank)
{
    while (count > 0 && ranks[count - 1] != rank) {
        count--;
    }
    return count > 0;
}

static char *own_address(enlistment *e)
{
    const char *address = rumor_client_local_address(e->errand.client);
    bool is_loopback = strncmp(address, "127.", 4) == 0 || strcmp(address, "::1") == 0;
    return rumor_arena_strdup(&e->errand.arena, is_loopback ? "" : address);
}

/* The first call asks for no ranks. Its answer says what to run, and shows this machine's address.
 */
static rumor_status call(enlistment *e, bool is_leaving, rumor_error *err)
{
    rumor_arena *arena = &e->errand.arena;
    rumor_arena_free(arena);
    Rumor__V1__EnlistRequest *request =
        rumor_message_new(arena, &rumor__v1__enlist_request__descriptor);
    Rumor__V1__Identity *identity = rumor_message_new(arena, &rumor__v1__identity__descriptor);
    uint32_t *ranks = RUMOR_NEW(arena, uint32_t, e->options->workers);
    uint64_t *process_ids = RUMOR_NEW(arena, uint64_t, e->options->workers);
    char *address = own_address(e);
    if (!request || !identity || !ranks || !process_ids || !address) {
        return rumor_fail_memory(err, "a request for ranks");
    }
    identity->job = (char *)e->options->job;
    identity->job_id = (char *)e->job_id;
    identity->release = RUMOR_VERSION;
    request->identity = identity;
    request->launcher_id = e->launcher_id;
    request->master_address = address;
    request->master_port = e->crew.own_port;
    request->wanted = e->job && !is_leaving ? count_in(e, VACANT) : 0;
    request->ranks = ranks;
    request->process_ids = process_ids;
    for (uint32_t i = 0; i < e->options->workers && !is_leaving; i++) {
        e->is_up_for_judgment[i] = has_rank(e, i) && e->crew.slots[i].ended;
        if (has_rank(e, i)) {
            ranks[request->n_ranks++] = e->crew.slots[i].rank;
            process_ids[request->n_process_ids++] = e->crew.slots[i].process_id;
        }
    }
    e->errand.request = request;
    return rumor_errand_start(&e->errand, err);
}

static rumor_status choose_command(enlistment *e, const Rumor__V1__JobSpec *spec, rumor_error *err)
{
    const Rumor__V1__KubernetesSpec *pod = spec && spec->launch ? spec->launch->kubernetes : NULL;
    size_t count = pod ? pod->n_command : 0;
    if (spec && count == 0 && !spec->model) {
        return rumor_fail(
            err, RUMOR_INVALID,
            "job '%s' has no `model`, so it needs your command: add -- python train.py",
            spec->name);
    }
    char **command = RUMOR_NEW(e->arena, char *, count + 2);
    bool is_whole = command != NULL;
    for (size_t i = 0; is_whole && i < count; i++) {
        command[i] = rumor_arena_strdup(e->arena, pod->command[i]);
        is_whole = command[i] != NULL;
    }
    if (!is_whole) {
        return rumor_fail_memory(err, "the workers' command");
    }
    e->crew.launch.command = command;
    return count > 0 ? RUMOR_OK : rumor_worker_path(e->arena, command, err);
}

/* The workers get the job's token, even if this process has the admin's. */
static rumor_status meet_job(enlistment *e, const Rumor__V1__EnlistResponse *answer,
                             rumor_error *err)
{
    e->job_id = rumor_arena_strdup(e->arena, answer->job_id);
    e->crew.launch.token = rumor_arena_strdup(e->arena, answer->job->token);
    if (!e->job_id || !e->crew.launch.token) {
        return rumor_fail_memory(err, "the job's token");
    }
    e->next_call_ms = 0;
    return e->crew.launch.command ? RUMOR_OK : choose_command(e, answer->job->spec, err);
}

/* The answer about a deleted job has only its state. */
static rumor_status keep_job(enlistment *e, const Rumor__V1__EnlistResponse *answer,
                             rumor_error *err)
{
    Rumor__V1__Job latest = answer->job ? *answer->job : (Rumor__V1__Job)RUMOR__V1__JOB__INIT;
    if (!latest.spec && e->job) {
        latest.spec = e->job->spec;
        latest.progress = e->job->progress;
    }
    if (!latest.spec || !latest.spec->timeouts || !latest.progress ||
        (latest.spec->model && !latest.spec->train)) {
        return rumor_fail(err, RUMOR_INTERNAL, "the coordinator sent a job without its spec");
    }
    RUMOR_TRY(e->job ? RUMOR_OK : meet_job(e, answer, err));
    rumor_arena fresh = {0};
    Rumor__V1__Job *job = rumor_message_copy(&fresh, &latest);
    if (!job) {
        rumor_arena_free(&fresh);
        return rumor_fail_memory(err, "the job");
    }
    rumor_arena_free(&e->job_arena);
    e->job_arena = fresh;
    e->job = job;
    return RUMOR_OK;
}

static void name_coordinators_host(enlistment *e)
{
    CURLU *url = curl_url();
    char *host = NULL;
    curl_url_set(url, CURLUPART_URL, e->options->coordinator, CURLU_DEFAULT_SCHEME);
    if (curl_url_get(url, CURLUPART_HOST, &host, 0) == CURLUE_OK) {
        const char *bare = host + (*host == '[');
        snprintf(e->master_address, HOST_SIZE, "%.*s", (int)strcspn(bare, "]"), bare);
    }
    curl_free(host);
    curl_url_cleanup(url);
}

/* Ranks start at different times, so each is told how the job is now. */
static void describe_job(enlistment *e, const Rumor__V1__EnlistResponse *answer)
{
    rumor_local_options *launch = &e->crew.launch;
    launch->job_workers = e->job->spec->workers;
    launch->master_port = answer->master_port ? answer->master_port : e->crew.own_port;
    launch->master_address = e->master_address;
    snprintf(e->master_address, HOST_SIZE, "%s", answer->master_address);
    if (!*answer->master_address) {
        name_coordinators_host(e);
    }
}

static rumor_status judge(enlistment *e, uint32_t local_rank, bool is_unused, rumor_error *err)
{
    const rumor_slot *slot = &e->crew.slots[local_rank];
    bool is_pod = e->options->is_pod;
    e->is_up_for_judgment[local_rank] = false;
    if (e->tenures[local_rank] == OUSTED && !is_pod) {
        e->tenures[local_rank] = VACANT;
        return RUMOR_OK;
    }
    /* A shrink has sent it away, and the job grew again before the next call. */
    bool was_removed =
        is_unused && !is_pod && e->job->epoch > 0 && slot->restarts < e->crew.launch.max_restarts;
    if (e->tenures[local_rank] == HELD &&
        (was_removed || rumor_crew_may_restart(&e->crew, local_rank))) {
        return rumor_crew_restart(&e->crew, local_rank, err);
    }
    e->tenures[local_rank] = RETIRED;
    e->failed = e->failed || rumor_slot_ended_well(slot) ? e->failed : slot;
    char how[RUMOR_EXIT_TEXT_SIZE];
    if (!is_pod) {
        rumor_display_say(&e->crew.display, "%s, and is not restarted; its rank is free",
                          rumor_slot_describe(slot, how));
    }
    return RUMOR_OK;
}

/* `answer` is NULL when none came. */
static rumor_status judge_all(enlistment *e, const Rumor__V1__EnlistResponse *answer,
                              rumor_error *err)
{
    for (uint32_t i = 0; i < e->options->workers; i++) {
        bool is_unused = answer && lists(answer->unused, answer->n_unused, e->crew.slots[i].rank);
        RUMOR_TRY(e->is_up_for_judgment[i] ? judge(e, i, is_unused, err) : RUMOR_OK);
    }
    return RUMOR_OK;
}

static rumor_status start(enlistment *e, const uint32_t *ranks, size_t count, rumor_error *err)
{
    rumor_local_options *launch = &e->crew.launch;
    uint32_t places[RUMOR_MAX_LOCAL_WORKERS];
    size_t placed = 0;
    for (uint32_t i = 0; i < e->options->workers; i++) {
        if (e->tenures[i] == VACANT && placed < count) {
            e->tenures[i] = HELD;
            e->crew.slots[i].rank = ranks[placed];
            places[placed++] = i;
        }
        launch->workers = has_rank(e, i) ? i + 1 : launch->workers;
    }
    if (placed == 0) {
        return RUMOR_OK;
    }
    launch->group_rank = (e->crew.slots[0].rank + launch->workers - 1) / launch->workers;
    char list[160] = "";
    for (size_t i = 0, used = 0; i < placed && used < sizeof list; i++) {
        used += (size_t)snprintf(list + used, sizeof list - used, " %u", ranks[i]);
    }
    rumor_display_say(&e->crew.display, "Job %s: starting %s for rank%s%s", e->options->job,
                      launch->command[0], placed == 1 ? "" : "s", list);
    for (size_t i = 0; i < placed; i++) {
        RUMOR_TRY(rumor_crew_start(&e->crew, places[i], ranks[i], err));
    }
    return RUMOR_OK;
}

static void point_out_spares(enlistment *e, uint32_t spares)
{
    if (spares > 0 && !e->has_said_full) {
        rumor_display_say(&e->crew.display,
                          "Job %s is full with its %u worker%s, so %u of the %u here wait%s for a "
                          "free rank. `rumor resize` makes room",
                          e->options->job, e->job->spec->workers,
                          e->job->spec->workers == 1 ? "" : "s", spares, e->options->workers,
                          spares == 1 ? "s" : "");
    }
    e->has_said_full = spares > 0;
}

static void end_if_hung(enlistment *e, uint32_t local_rank, const Rumor__V1__EnlistResponse *answer)
{
    rumor_slot *slot = &e->crew.slots[local_rank];
    if (!slot->ended && !slot->is_dismissed && lists(answer->hung, answer->n_hung, slot->rank)) {
        rumor_display_say(&e->crew.display,
                          "worker %u has been lost for %g s (timeouts.stallSeconds), and is killed",
                          slot->rank, e->job->spec->timeouts->stall_seconds);
        slot->is_dismissed = true;
        rumor_local_kill(e->crew.local, local_rank);
    }
}

static rumor_status follow(enlistment *e, const Rumor__V1__EnlistResponse *answer, rumor_error *err)
{
    if (e->trouble.code != RUMOR_OK) {
        rumor_display_say(&e->crew.display, "The coordinator answers again");
    }
    e->trouble.code = RUMOR_OK;
    e->heard_ms = rumor_now_ms();
    e->next_call_ms = e->heard_ms + answer->again_ms;
    RUMOR_TRY(keep_job(e, answer, err));
    for (uint32_t i = 0; i < e->options->workers; i++) {
        rumor_slot *slot = &e->crew.slots[i];
        if (has_rank(e, i)) {
            /* Nobody knows any more who finished a job that has been deleted. */
            slot->finished =
                !answer->job->spec || lists(answer->finished, answer->n_finished, slot->rank);
            e->tenures[i] = lists(answer->kept, answer->n_kept, slot->rank) ? HELD : OUSTED;
            end_if_hung(e, i, answer);
        }
    }
    if (rumor_job_has_ended(e->job)) {
        return RUMOR_OK;
    }
    if (!e->options->is_pod) {
        describe_job(e, answer);
    }
    const Rumor__V1__EnlistRequest *asked = e->errand.request;
    RUMOR_TRY(start(e, answer->granted, answer->n_granted, err));
    point_out_spares(e, asked->wanted - (uint32_t)RUMOR_MIN(answer->n_granted, asked->wanted));
    return judge_all(e, answer, err);
}

static bool have_all_ended_well(const enlistment *e)
{
    uint32_t well = 0;
    for (uint32_t i = 0; i < e->options->workers; i++) {
        well += has_rank(e, i) && rumor_slot_ended_well(&e->crew.slots[i]);
    }
    return well > 0 && well == count_in(e, HELD) + count_in(e, OUSTED);
}

/* Workers train on without their coordinator, so nothing that it does ends them here. */
static rumor_status bear(enlistment *e, const rumor_error *trouble, rumor_error *err)
{
    rumor_status code = trouble->code;
    bool may_pass = code == RUMOR_UNAVAILABLE || code == RUMOR_TIMEOUT || code == RUMOR_EXHAUSTED ||
                    code == RUMOR_INTERNAL || code == RUMOR_ABORTED;
    bool is_new = code != e->trouble.code;
    e->trouble = *trouble;
    e->next_call_ms = rumor_now_ms() + RETRY_MS;
    if (e->options->is_pod) {
        return judge_all(e, NULL, err);
    }
    int64_t patience_ms = have_all_ended_well(e) ? LAST_NEWS_MS : PATIENCE_MS;
    if (rumor_local_count_running(e->crew.local) == 0 &&
        (!may_pass || rumor_now_ms() - e->heard_ms > patience_ms)) {
        *err = *trouble;
        return e->job ? rumor_fail_within(err, code, "cannot tell how the job ends") : code;
    }
    if (is_new) {
        rumor_display_say(&e->crew.display, "%s; trying again", trouble->message);
    }
    return RUMOR_OK;
}

static bool is_call_due(const enlistment *e)
{
    bool has_news = false;
    for (uint32_t i = 0; i < e->options->workers; i++) {
        has_news |= has_rank(e, i) && e->crew.slots[i].ended && !e->is_up_for_judgment[i];
    }
    return !e->errand.is_out && (has_news || rumor_now_ms() >= e->next_call_ms);
}

static rumor_status give_up(const enlistment *e, rumor_error *err)
{
    char how[RUMOR_EXIT_TEXT_SIZE];
    if (e->failed) {
        return rumor_fail(err, RUMOR_ABORTED, "no worker is left on this machine: %s",
                          rumor_slot_describe(e->failed, how));
    }
    bool never_joined = e->job && rumor_job_is(e->job, "pending") && !e->job->spec->model;
    return rumor_fail(
        err, RUMOR_ABORTED, "every worker on this machine has exited before the job%s%s",
        never_joined ? " had started; " : "'s end", never_joined ? rumor_how_to_join : "");
}

/* The last answer may be older than the job's end, and a script may be writing its model. */
static bool has_just_succeeded(enlistment *e)
{
    if (!e->job || e->trouble.code != RUMOR_OK || rumor_local_count_running(e->crew.local) == 0) {
        return false;
    }
    rumor_errand_recall(&e->errand, 0);
    if (call(e, false, NULL) != RUMOR_OK) {
        return false;
    }
    rumor_errand_recall(&e->errand, RETRY_MS);
    const Rumor__V1__EnlistResponse *answer = e->errand.response;
    return e->errand.outcome.code == RUMOR_OK && answer->job &&
           rumor_job_is(answer->job, "succeeded") && follow(e, answer, NULL) == RUMOR_OK;
}

/* Until the job ends, or this machine has no more to give it. */
static rumor_status serve(enlistment *e, rumor_error *err)
{
    const rumor_enlistment *options = e->options;
    while (!e->job || !rumor_job_has_ended(e->job)) {
        if (e->crew.interrupted_ms) {
            return has_just_succeeded(e) ? rumor_crew_see_off(&e->crew, e->job, false, err)
                                         : rumor_fail(err, RUMOR_CANCELLED, "interrupted");
        }
        uint32_t retired = count_in(e, RETIRED);
        /* Its spare places would only run the same command again, once each. */
        bool is_spent = retired > 0 && retired + count_in(e, VACANT) == options->workers;
        if (is_spent || (options->is_pod && e->failed)) {
            return options->is_pod ? RUMOR_OK : give_up(e, err);
        }
        RUMOR_TRY(is_call_due(e) ? call(e, false, err) : RUMOR_OK);
        if (e->job && e->trouble.code == RUMOR_OK && !options->is_pod) {
            rumor_display_show(&e->crew.display, e->job);
        }
        bool is_eager = e->errand.is_out && e->trouble.code == RUMOR_OK;
        rumor_crew_wait(&e->crew, is_eager ? EAGER_TICK_MS : RUMOR_CREW_TICK_MS);
        if (rumor_errand_returns(&e->errand)) {
            const rumor_error *outcome = &e->errand.outcome;
            RUMOR_TRY(outcome->code == RUMOR_OK ? follow(e, e->errand.response, err)
                                                : bear(e, outcome, err));
        }
    }
    return rumor_crew_see_off(&e->crew, e->job, false, err);
}

static rumor_status start_pod(enlistment *e, rumor_error *err)
{
    const rumor_enlistment *options = e->options;
    uint32_t ranks[RUMOR_MAX_LOCAL_WORKERS];
    for (uint32_t i = 0; i < options->workers; i++) {
        ranks[i] =
            (uint32_t)RUMOR_MIN((uint64_t)options->pod_index * options->workers + i, INT32_MAX);
    }
    e->crew.waits_for_stop = true;
    RUMOR_TRY(e->crew.launch.command ? RUMOR_OK : choose_command(e, NULL, err));
    return start(e, ranks, options->workers, err);
}

/* Workers that were killed for not having finished are no failure of the pod. */
static int status_of_pod(enlistment *e, rumor_status status)
{
    bool has_succeeded = status == RUMOR_OK && e->job && rumor_job_is(e->job, "succeeded");
    for (uint32_t i = 0; !e->failed && !has_succeeded && i < e->options->workers; i++) {
        const rumor_slot *slot = &e->crew.slots[i];
        e->failed = slot->ended && !rumor_slot_ended_well(slot) ? slot : NULL;
    }
    if (!e->failed) {
        return 0;
    }
    const rumor_local_exit *exit = &e->failed->exit;
    int code = exit->signal_number ? SIGNAL_STATUS_BASE + exit->signal_number : exit->status;
    rumor_display_say(&e->crew.display, "rank %u ended with status %d, and so does its pod",
                      e->failed->rank, code);
    return code;
}

/* So that a spare need not wait for the ranks' claims to run out. */
static void leave(enlistment *e)
{
    rumor_errand_recall(&e->errand, 0);
    if (e->job && !rumor_job_has_ended(e->job) && call(e, true, NULL) == RUMOR_OK) {
        rumor_errand_recall(&e->errand, FAREWELL_MS);
    }
}

static rumor_status see_through(enlistment *e, int *pod_status, rumor_error *err)
{
    const rumor_enlistment *options = e->options;
    const char *token = getenv("RUMOR_TOKEN");
    RUMOR_TRY(rumor_client_create(options->coordinator, token, &e->errand.client, err));
    if (getentropy(&e->launcher_id, sizeof e->launcher_id) != 0) {
        return rumor_fail(err, RUMOR_IO, "cannot get random bytes: %m");
    }
    e->crew.launch.coordinator = options->coordinator;
    e->crew.launch.job = options->job;
    e->crew.launch.token = token ? token : "";
    RUMOR_TRY(options->is_pod ? start_pod(e, err) : RUMOR_OK);
    rumor_status status = serve(e, err);
    rumor_crew_stop(&e->crew, status, err);
    leave(e);
    if (options->is_pod) {
        *pod_status = status_of_pod(e, status);
        return *pod_status || status == RUMOR_CANCELLED ? RUMOR_OK : status;
    }
    if (status == RUMOR_OK) {
        rumor_display_say(&e->crew.display, "Job %s has succeeded", options->job);
    }
    return status;
}

rumor_status rumor_enlist(rumor_arena *arena, const rumor_enlistment *options, int *pod_status,
                          rumor_error *err)
{
    *pod_status = 0;
    enlistment *e = RUMOR_NEW(arena, enlistment, 1);
    if (!e) {
        return rumor_fail_memory(err, "the table of workers");
    }
    e->options = options;
    e->arena = arena;
    e->job_id = "";
    e->heard_ms = rumor_now_ms();
    e->errand.method = "Enlist";
    rumor_status status = rumor_crew_open(&e->crew, &options->crew, err);
    status = status == RUMOR_OK ? see_through(e, pod_status, err) : status;
    rumor_crew_close(&e->crew);
    rumor_client_destroy(e->errand.client);
    rumor_arena_free(&e->errand.arena);
    rumor_arena_free(&e->job_arena);
    return status;
}
