#include "coordinator/cli/log_sender.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/defaults.h"
#include "common/thread.h"

enum {
    TIMEOUT_MS = 10000,
    ROUND_MS = 250,
    RETRY_MS = 2000,
    FLUSH_MS = 3000,
    DRAIN_MS = 250,
    PAUSE_US = 1000,
    CAUSE_SIZE = 320,
};

struct rumor_parcel {
    rumor_relay *relay;
    Rumor__V1__SendLogRequest request; /* under the sender's mutex, as is `link` */
    TAILQ_ENTRY(rumor_parcel) link;
    uint64_t sent_bytes;
    int64_t due_ms;
    bool has_tried_ending;
};

struct rumor_log_sender {
    rumor_client *client;
    const char *job;
    pthread_t thread;
    rumor_tail tail; /* the thread's copy */

    pthread_mutex_t mutex;
    pthread_cond_t changed;
    TAILQ_HEAD(, rumor_parcel) parcels; /* only the thread removes any */
    uint32_t untried_endings;
    bool has_news;
    bool is_closing;
    char cause[CAUSE_SIZE];
};

static bool is_due(const rumor_parcel *parcel)
{
    if (parcel->request.ending_case && !parcel->has_tried_ending) {
        return rumor_relay_is_drained(parcel->relay);
    }
    return rumor_now_ms() >= parcel->due_ms &&
           (parcel->request.ending_case ||
            rumor_relay_count_bytes(parcel->relay) > parcel->sent_bytes);
}

/* Returns whether that was the last of it. It lets go of the mutex meanwhile. */
static bool deliver(rumor_log_sender *sender, rumor_parcel *parcel)
{
    Rumor__V1__SendLogRequest request = parcel->request;
    pthread_mutex_unlock(&sender->mutex);
    uint64_t byte_count = rumor_relay_count_bytes(parcel->relay);
    rumor_relay_copy_tail(parcel->relay, &sender->tail);
    rumor_arena arena = {0};
    Rumor__V1__SendLogResponse *response = NULL;
    rumor_status status = rumor_tail_send(sender->client, sender->job, &sender->tail, request,
                                          TIMEOUT_MS, &arena, &response, NULL);
    pthread_mutex_lock(&sender->mutex);
    parcel->due_ms = rumor_now_ms() + (status == RUMOR_OK ? response->again_ms : RETRY_MS);
    parcel->sent_bytes = status == RUMOR_OK ? byte_count : parcel->sent_bytes;
    if (request.ending_case && !parcel->has_tried_ending) {
        parcel->has_tried_ending = true;
        sender->untried_endings--;
        pthread_cond_broadcast(&sender->changed);
    }
    if (status == RUMOR_OK && request.exit_status != 0 && !request.was_stopped) {
        snprintf(sender->cause, sizeof sender->cause, "%s", response->cause);
    }
    rumor_arena_free(&arena);
    return request.ending_case && status != RUMOR_UNAVAILABLE && status != RUMOR_TIMEOUT;
}

static void discard(rumor_log_sender *sender, rumor_parcel *parcel)
{
    TAILQ_REMOVE(&sender->parcels, parcel, link);
    rumor_relay_close(parcel->relay);
    free(parcel);
}

static void *run(void *context)
{
    rumor_log_sender *sender = context;
    pthread_mutex_lock(&sender->mutex);
    while (!sender->is_closing) {
        sender->has_news = false;
        rumor_parcel *parcel = TAILQ_FIRST(&sender->parcels);
        while (parcel && !sender->is_closing) {
            bool is_done = is_due(parcel) && deliver(sender, parcel);
            rumor_parcel *next = TAILQ_NEXT(parcel, link);
            if (is_done) {
                discard(sender, parcel);
            }
            parcel = next;
        }
        if (!sender->has_news && !sender->is_closing) {
            rumor_cond_wait_until(&sender->changed, &sender->mutex, rumor_now_ms() + ROUND_MS);
        }
    }
    pthread_mutex_unlock(&sender->mutex);
    return NULL;
}

static void free_sender(rumor_log_sender *sender)
{
    for (rumor_parcel *parcel = TAILQ_FIRST(&sender->parcels), *next; parcel; parcel = next) {
        next = TAILQ_NEXT(parcel, link);
        discard(sender, parcel);
    }
    rumor_client_destroy(sender->client);
    pthread_cond_destroy(&sender->changed);
    pthread_mutex_destroy(&sender->mutex);
    free(sender);
}

rumor_status rumor_log_sender_open(const char *url, const char *token, const char *job,
                                   rumor_log_sender **out, rumor_error *err)
{
    rumor_log_sender *sender = *out = calloc(1, sizeof *sender);
    if (!sender) {
        return rumor_fail_memory(err, "the workers' logs");
    }
    sender->job = job;
    TAILQ_INIT(&sender->parcels);
    pthread_mutex_init(&sender->mutex, NULL);
    rumor_cond_init(&sender->changed);
    rumor_status status = rumor_client_create(url, token, &sender->client, err);
    if (status == RUMOR_OK) {
        status = rumor_thread_start(&sender->thread, "rumor-sender", run, sender, err);
    }
    if (status != RUMOR_OK) {
        free_sender(sender);
        *out = NULL;
    }
    return status;
}

void rumor_log_sender_close(rumor_log_sender *sender)
{
    if (!sender) {
        return;
    }
    pthread_mutex_lock(&sender->mutex);
    sender->is_closing = true;
    pthread_cond_broadcast(&sender->changed);
    pthread_mutex_unlock(&sender->mutex);
    rumor_client_interrupt(sender->client);
    pthread_join(sender->thread, NULL);
    free_sender(sender);
}

rumor_parcel *rumor_log_sender_add(rumor_log_sender *sender, rumor_relay *relay,
                                   const rumor_local_worker *worker, pid_t pid)
{
    rumor_parcel *parcel = calloc(1, sizeof *parcel);
    if (!parcel) {
        rumor_relay_close(relay);
        return NULL;
    }
    parcel->relay = relay;
    rumor__v1__send_log_request__init(&parcel->request);
    parcel->request.process_id = worker->process_id;
    parcel->request.pid = (uint32_t)pid;
    RUMOR_SET_FIELD(&parcel->request, rank, worker->rank);
    pthread_mutex_lock(&sender->mutex);
    TAILQ_INSERT_TAIL(&sender->parcels, parcel, link);
    pthread_mutex_unlock(&sender->mutex);
    return parcel;
}

void rumor_log_sender_end(rumor_log_sender *sender, rumor_parcel *parcel,
                          const rumor_local_exit *exit, bool was_stopped)
{
    rumor_relay_finish(parcel->relay);
    int64_t deadline_ms = rumor_now_ms() + DRAIN_MS;
    while (!rumor_relay_is_drained(parcel->relay) && rumor_now_ms() < deadline_ms) {
        usleep(PAUSE_US);
    }
    pthread_mutex_lock(&sender->mutex);
    Rumor__V1__SendLogRequest *request = &parcel->request;
    if (exit->signal_number) {
        request->ending_case = RUMOR__V1__SEND_LOG_REQUEST__ENDING_SIGNAL_NUMBER;
        request->signal_number = (uint32_t)exit->signal_number;
    } else {
        request->ending_case = RUMOR__V1__SEND_LOG_REQUEST__ENDING_EXIT_STATUS;
        request->exit_status = (uint32_t)exit->status;
    }
    request->was_stopped = was_stopped;
    request->out_of_memory = exit->out_of_memory;
    sender->untried_endings++;
    sender->has_news = true;
    pthread_cond_broadcast(&sender->changed);
    pthread_mutex_unlock(&sender->mutex);
}

void rumor_log_sender_flush(rumor_log_sender *sender)
{
    int64_t deadline_ms = rumor_now_ms() + FLUSH_MS;
    pthread_mutex_lock(&sender->mutex);
    while (sender->untried_endings > 0 && rumor_now_ms() < deadline_ms) {
        rumor_cond_wait_until(&sender->changed, &sender->mutex, deadline_ms);
    }
    pthread_mutex_unlock(&sender->mutex);
}

void rumor_log_sender_explain(rumor_log_sender *sender, rumor_error *err)
{
    pthread_mutex_lock(&sender->mutex);
    const char *cause = sender->cause;
    bool is_only_status = strncmp(cause, "it ", strlen("it ")) == 0;
    if (*cause && !is_only_status && !strstr(err->message, cause)) {
        rumor_error_set(err, err->code, "%s (%s)", err->message, cause);
    }
    pthread_mutex_unlock(&sender->mutex);
}
