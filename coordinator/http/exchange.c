#include "coordinator/http/exchange.h"

#include <stdlib.h>

#include "common/clock.h"
#include "coordinator/http/reply.h"
#include "coordinator/http/request.h"

enum {
    /* Larger bodies are read and written beside the loop. */
    LOOP_BODY_BYTES = 16 << 10,
    LOOP_PLAN_ITEMS = 256,
    /* Three bounds on all exchanges at once: for bodies that are not yet decoded, for messages, and
     * for replies that are not yet sent. Small ones pass all three, so that heartbeats do. */
    MAX_BUFFERED_BYTES = 4 * RUMOR_MAX_BODY_BYTES,
    MAX_CALL_BYTES = 3 * RUMOR_MAX_REQUEST_BYTES,
    MAX_UNSENT_BYTES = 64 << 20,
    SMALL_CALL_BYTES = 32 << 10,
    REPLY_PATIENCE_MS = 30000,
    /* A refused body is read to its end, since closing on unread bytes would reset the connection
     * before the client has seen why. Past this, it is closed anyway. */
    MAX_DISCARDED_BYTES = 8 * RUMOR_MAX_BODY_BYTES,
    /* libmicrohttpd walks all suspended connections whenever it resumes any. A pause of a
     * millisecond for each so many keeps that a small share of the loop's time at any size. */
    SUSPENDED_PER_MS = 500,
};

void rumor_exchanges_init(rumor_site *site)
{
    STAILQ_INIT(&site->answered);
    STAILQ_INIT(&site->unencoded);
    site->call_budget.limit_bytes = MAX_CALL_BYTES;
}

int64_t rumor_exchanges_due_ms(const rumor_site *site)
{
    return STAILQ_EMPTY(&site->answered) ? INT64_MAX : site->next_resume_ms;
}

void rumor_exchanges_resume(rumor_site *site)
{
    int64_t now_ms = rumor_now_ms();
    if (now_ms < rumor_exchanges_due_ms(site)) {
        return;
    }
    const rumor_exchange *exchange;
    STAILQ_FOREACH(exchange, &site->answered, link)
    {
        MHD_resume_connection(exchange->connection);
        site->suspended--;
    }
    STAILQ_INIT(&site->answered);
    site->next_resume_ms = now_ms + (int64_t)(site->suspended / SUSPENDED_PER_MS);
}

static void become_ready(void *context)
{
    rumor_exchange *exchange = context;
    rumor_call *call = &exchange->call;
    if (call->err.code != RUMOR_OK && call->arena.refusal == RUMOR_ARENA_OVER_BUDGET) {
        rumor_error_set(&call->err, RUMOR_UNAVAILABLE,
                        "requests in progress take all of their %d MiB; try again, or ask for less",
                        MAX_CALL_BYTES >> 20);
    }
    if (exchange->reply.size > LOOP_BODY_BYTES) {
        exchange->counted_reply_bytes = exchange->reply.size;
        exchange->site->reply_bytes += exchange->reply.size;
    }
    if (exchange->phase == RUMOR_SUSPENDED) {
        STAILQ_INSERT_TAIL(&exchange->site->answered, exchange, link);
    }
    exchange->phase = RUMOR_READY;
}

static void run(rumor_exchange *exchange, bool slow, void (*work)(void *), void (*done)(void *))
{
    if (slow) {
        exchange->task = (rumor_task){.work = work, .done = done, .context = exchange};
        rumor_lanes_submit(exchange->site->lanes, RUMOR_LANE_CODEC, &exchange->task);
    } else {
        work(exchange);
        done(exchange);
    }
}

static void encode(void *context)
{
    rumor_exchange *exchange = context;
    rumor_call *call = &exchange->call;
    rumor_body_write(call->response, exchange->format, &exchange->reply, &call->err);
}

static bool is_slow_to_encode(const rumor_exchange *exchange)
{
    const ProtobufCMessageDescriptor *type = exchange->call.method->output;
    /* An epoch's assignments never queue behind someone's large listing, while there is room. */
    if (type == &rumor__v1__enter_epoch_response__descriptor &&
        exchange->site->reply_bytes < MAX_UNSENT_BYTES) {
        return false;
    }
    /* Even measuring a large plan takes long. */
    const Rumor__V1__GetTasksResponse *tasks = exchange->call.response;
    if (type == &rumor__v1__plan__descriptor ||
        (type == &rumor__v1__get_tasks_response__descriptor &&
         tasks->n_graph + tasks->plan->n_schedule > LOOP_PLAN_ITEMS)) {
        return true;
    }
    return protobuf_c_message_get_packed_size(exchange->call.response) > LOOP_BODY_BYTES;
}

static void finish_encoding(void *context)
{
    rumor_exchange *exchange = context;
    exchange->site->is_encoding = false;
    become_ready(exchange);
}

void rumor_exchanges_encode(rumor_site *site, bool closing)
{
    for (rumor_exchange *next; !site->is_encoding && (next = STAILQ_FIRST(&site->unencoded));) {
        bool has_room = site->reply_bytes < MAX_UNSENT_BYTES;
        if (!has_room && !closing && rumor_now_ms() < next->patience_ms) {
            return;
        }
        STAILQ_REMOVE_HEAD(&site->unencoded, link);
        if (has_room) {
            site->is_encoding = true;
            run(next, true, encode, finish_encoding);
        } else {
            rumor_error_set(&next->call.err, RUMOR_UNAVAILABLE,
                            "other clients have yet to read %d MiB of responses; try again",
                            MAX_UNSENT_BYTES >> 20);
            become_ready(next);
        }
    }
}

static void on_answered(rumor_call *call)
{
    rumor_exchange *exchange = (rumor_exchange *)call;
    if (call->err.code != RUMOR_OK) {
        become_ready(exchange);
    } else if (is_slow_to_encode(exchange)) {
        exchange->patience_ms = rumor_now_ms() + REPLY_PATIENCE_MS;
        STAILQ_INSERT_TAIL(&exchange->site->unencoded, exchange, link);
    } else {
        run(exchange, false, encode, become_ready);
    }
}

static void drop_request_body(rumor_exchange *exchange)
{
    exchange->site->buffered_bytes -= exchange->request.size;
    free(exchange->request.bytes);
    exchange->request = (rumor_body){0};
}

static void decode(void *context)
{
    rumor_request_decode(context);
}

static void make_call(void *context)
{
    rumor_exchange *exchange = context;
    drop_request_body(exchange);
    if (exchange->call.err.code != RUMOR_OK) {
        become_ready(exchange);
        return;
    }
    exchange->call.done = on_answered;
    /* Anew, so that a change that was made is never refused for want of room for its answer. */
    exchange->call.arena.free_bytes = SMALL_CALL_BYTES;
    rumor_service_call(exchange->site->service, &exchange->call);
}

static void start_work(rumor_exchange *exchange)
{
    exchange->phase = RUMOR_WORKING;
    if (exchange->call.err.code != RUMOR_OK || !exchange->call.method) {
        become_ready(exchange);
    } else if (exchange->match.route->has_body) {
        size_t size = exchange->request.size;
        if (exchange->gzipped && rumor_body_inflate_small(&exchange->request, LOOP_BODY_BYTES)) {
            exchange->gzipped = false;
            exchange->site->buffered_bytes += exchange->request.size - size;
        }
        bool slow = exchange->gzipped || exchange->request.size > LOOP_BODY_BYTES;
        run(exchange, slow, decode, make_call);
    } else {
        make_call(exchange);
    }
}

static void receive(rumor_exchange *exchange, const char *bytes, size_t size)
{
    rumor_site *site = exchange->site;
    rumor_error *err = &exchange->call.err;
    exchange->received_bytes += size;
    if (err->code != RUMOR_OK || !exchange->match.route->has_body) {
        return;
    }
    if (exchange->received_bytes > LOOP_BODY_BYTES && site->buffered_bytes > MAX_BUFFERED_BYTES) {
        rumor_error_set(err, RUMOR_UNAVAILABLE,
                        "%d MiB of other requests are waiting to be read; try again",
                        MAX_BUFFERED_BYTES >> 20);
    } else if (rumor_body_append(&exchange->request, bytes, size, err) == RUMOR_OK) {
        site->buffered_bytes += size;
        return;
    }
    drop_request_body(exchange);
}

static enum MHD_Result begin(rumor_site *site, struct MHD_Connection *connection, const char *verb,
                             const char *path, void **state)
{
    rumor_exchange *exchange = calloc(1, sizeof *exchange);
    if (!exchange) {
        return MHD_NO;
    }
    *state = exchange;
    site->exchanges++;
    exchange->site = site;
    exchange->connection = connection;
    exchange->call.arena =
        (rumor_arena){.budget = &site->call_budget, .free_bytes = SMALL_CALL_BYTES};
    bool surplus =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    if (surplus && site->connections > site->max_connections) {
        rumor_error_set(
            &exchange->call.err, RUMOR_UNAVAILABLE,
            "the coordinator is at its limit of %zu connections; raise --max-connections, "
            "or its limit on open files (ulimit -n)",
            site->max_connections);
    } else if (rumor_request_admit(exchange, verb, path) == RUMOR_OK) {
        return MHD_YES;
    }
    bool refuse_now = rumor_request_header(exchange, MHD_HTTP_HEADER_EXPECT) ||
                      rumor_request_stated_size(exchange) > MAX_DISCARDED_BYTES;
    return refuse_now ? rumor_reply_send(exchange, verb, path) : MHD_YES;
}

enum MHD_Result rumor_exchange_step(void *site, struct MHD_Connection *connection, const char *path,
                                    const char *verb, const char *version, const char *upload,
                                    size_t *upload_size, void **state)
{
    (void)version;
    rumor_exchange *exchange = *state;
    if (!exchange) {
        return begin(site, connection, verb, path, state);
    }
    if (*upload_size > 0) {
        receive(exchange, upload, *upload_size);
        *upload_size = 0;
        return exchange->received_bytes > MAX_DISCARDED_BYTES ? MHD_NO : MHD_YES;
    }
    if (exchange->phase == RUMOR_RECEIVING) {
        start_work(exchange);
    }
    if (exchange->phase == RUMOR_READY) {
        enum MHD_Result result = rumor_reply_send(exchange, verb, path);
        /* A client that reads slowly holds nothing but its reply. */
        rumor_call_release(&exchange->call);
        return result;
    }
    /* A suspended connection is never closed under us, so the exchange outlives its call. */
    exchange->phase = RUMOR_SUSPENDED;
    exchange->site->suspended++;
    MHD_suspend_connection(connection);
    return MHD_YES;
}

void rumor_exchange_end(void *site, struct MHD_Connection *connection, void **state,
                        enum MHD_RequestTerminationCode reason)
{
    (void)site;
    (void)connection;
    (void)reason;
    rumor_exchange *exchange = *state;
    if (!exchange) {
        return;
    }
    *state = NULL;
    exchange->site->exchanges--;
    exchange->site->reply_bytes -= exchange->counted_reply_bytes;
    drop_request_body(exchange);
    rumor_call_release(&exchange->call);
    free(exchange->reply.bytes);
    free(exchange);
}
