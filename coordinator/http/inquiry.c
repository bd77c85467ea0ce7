#include "coordinator/http/inquiry.h"

#include <netdb.h>
#include <stdlib.h>

#include "common/clock.h"
#include "coordinator/http/reply.h"
#include "coordinator/http/request.h"

enum {
    /* Larger bodies are read and written beside the loop. */
    LOOP_BODY_BYTES = 16 << 10,
    LOOP_PLAN_ITEMS = 256,
    /* Three bounds on all inquiries at once: for bodies that are not yet decoded, for messages, and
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

void rumor_inquiries_init(rumor_site *site)
{
    STAILQ_INIT(&site->answered);
    STAILQ_INIT(&site->unencoded);
    site->call_budget.limit_bytes = MAX_CALL_BYTES;
}

int64_t rumor_inquiries_due_ms(const rumor_site *site)
{
    return STAILQ_EMPTY(&site->answered) ? INT64_MAX : site->next_resume_ms;
}

void rumor_inquiries_resume(rumor_site *site)
{
    int64_t now_ms = rumor_now_ms();
    if (now_ms < rumor_inquiries_due_ms(site)) {
        return;
    }
    const rumor_inquiry *inquiry;
    STAILQ_FOREACH(inquiry, &site->answered, link)
    {
        MHD_resume_connection(inquiry->connection);
        site->suspended--;
    }
    STAILQ_INIT(&site->answered);
    site->next_resume_ms = now_ms + (int64_t)(site->suspended / SUSPENDED_PER_MS);
}

static void become_ready(void *context)
{
    rumor_inquiry *inquiry = context;
    rumor_call *call = &inquiry->call;
    if (call->err.code != RUMOR_OK && call->arena.refusal == RUMOR_ARENA_OVER_BUDGET) {
        rumor_error_set(&call->err, RUMOR_UNAVAILABLE,
                        "requests in progress take all of their %d MiB; try again, or ask for less",
                        MAX_CALL_BYTES >> 20);
    }
    if (inquiry->reply.size > LOOP_BODY_BYTES) {
        inquiry->counted_reply_bytes = inquiry->reply.size;
        inquiry->site->reply_bytes += inquiry->reply.size;
    }
    if (inquiry->phase == RUMOR_INQUIRY_SUSPENDED) {
        STAILQ_INSERT_TAIL(&inquiry->site->answered, inquiry, link);
    }
    inquiry->phase = RUMOR_INQUIRY_READY;
}

static void run(rumor_inquiry *inquiry, bool slow, void (*work)(void *), void (*done)(void *))
{
    if (slow) {
        inquiry->task = (rumor_task){.work = work, .done = done, .context = inquiry};
        rumor_clerks_submit(inquiry->site->clerks, RUMOR_CLERK_BODIES, &inquiry->task);
    } else {
        work(inquiry);
        done(inquiry);
    }
}

static void encode(void *context)
{
    rumor_inquiry *inquiry = context;
    rumor_call *call = &inquiry->call;
    rumor_body_write(call->response, inquiry->format, &inquiry->reply, &call->err);
}

static bool is_slow_to_encode(const rumor_inquiry *inquiry)
{
    const ProtobufCMessageDescriptor *type = inquiry->call.method->output;
    /* An epoch's assignments never queue behind someone's large listing, while there is room. */
    if (type == &rumor__v1__enter_epoch_response__descriptor &&
        inquiry->site->reply_bytes < MAX_UNSENT_BYTES) {
        return false;
    }
    /* Even measuring a large plan takes long. */
    const Rumor__V1__GetTasksResponse *tasks = inquiry->call.response;
    if (type == &rumor__v1__plan__descriptor ||
        (type == &rumor__v1__get_tasks_response__descriptor &&
         tasks->n_graph + tasks->plan->n_schedule > LOOP_PLAN_ITEMS)) {
        return true;
    }
    return protobuf_c_message_get_packed_size(inquiry->call.response) > LOOP_BODY_BYTES;
}

static void finish_encoding(void *context)
{
    rumor_inquiry *inquiry = context;
    inquiry->site->is_encoding = false;
    become_ready(inquiry);
}

void rumor_inquiries_encode(rumor_site *site, bool closing)
{
    for (rumor_inquiry *next; !site->is_encoding && (next = STAILQ_FIRST(&site->unencoded));) {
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
    rumor_inquiry *inquiry = (rumor_inquiry *)call;
    if (call->err.code != RUMOR_OK) {
        become_ready(inquiry);
    } else if (is_slow_to_encode(inquiry)) {
        inquiry->patience_ms = rumor_now_ms() + REPLY_PATIENCE_MS;
        STAILQ_INSERT_TAIL(&inquiry->site->unencoded, inquiry, link);
    } else {
        run(inquiry, false, encode, become_ready);
    }
}

static void drop_request_body(rumor_inquiry *inquiry)
{
    inquiry->site->buffered_bytes -= inquiry->request.size;
    free(inquiry->request.bytes);
    inquiry->request = (rumor_body){0};
}

static void decode(void *context)
{
    rumor_request_decode(context);
}

static void make_call(void *context)
{
    rumor_inquiry *inquiry = context;
    drop_request_body(inquiry);
    if (inquiry->call.err.code != RUMOR_OK) {
        become_ready(inquiry);
        return;
    }
    inquiry->call.done = on_answered;
    /* Anew, so that a change that was made is never refused for want of room for its answer. */
    inquiry->call.arena.free_bytes = SMALL_CALL_BYTES;
    rumor_service_call(inquiry->site->service, &inquiry->call);
}

static void start_work(rumor_inquiry *inquiry)
{
    inquiry->phase = RUMOR_INQUIRY_WORKING;
    if (inquiry->call.err.code != RUMOR_OK || !inquiry->call.method) {
        become_ready(inquiry);
    } else if (inquiry->match.route->has_body) {
        size_t size = inquiry->request.size;
        if (inquiry->gzipped && rumor_body_inflate_small(&inquiry->request, LOOP_BODY_BYTES)) {
            inquiry->gzipped = false;
            inquiry->site->buffered_bytes += inquiry->request.size - size;
        }
        bool slow = inquiry->gzipped || inquiry->request.size > LOOP_BODY_BYTES;
        run(inquiry, slow, decode, make_call);
    } else {
        make_call(inquiry);
    }
}

static void receive(rumor_inquiry *inquiry, const char *bytes, size_t size)
{
    rumor_site *site = inquiry->site;
    rumor_error *err = &inquiry->call.err;
    inquiry->received_bytes += size;
    if (err->code != RUMOR_OK || !inquiry->match.route->has_body) {
        return;
    }
    if (inquiry->received_bytes > LOOP_BODY_BYTES && site->buffered_bytes > MAX_BUFFERED_BYTES) {
        rumor_error_set(err, RUMOR_UNAVAILABLE,
                        "%d MiB of other requests are waiting to be read; try again",
                        MAX_BUFFERED_BYTES >> 20);
    } else if (rumor_body_append(&inquiry->request, bytes, size, err) == RUMOR_OK) {
        site->buffered_bytes += size;
        return;
    }
    drop_request_body(inquiry);
}

static enum MHD_Result begin(rumor_site *site, struct MHD_Connection *connection, const char *verb,
                             const char *path, void **state)
{
    rumor_inquiry *inquiry = calloc(1, sizeof *inquiry);
    if (!inquiry) {
        return MHD_NO;
    }
    *state = inquiry;
    site->inquiries++;
    inquiry->site = site;
    inquiry->connection = connection;
    getnameinfo(
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CLIENT_ADDRESS)->client_addr,
        sizeof(struct sockaddr_in6), inquiry->call.caller, sizeof inquiry->call.caller, NULL, 0,
        NI_NUMERICHOST);
    inquiry->call.arena =
        (rumor_arena){.budget = &site->call_budget, .free_bytes = SMALL_CALL_BYTES};
    bool surplus =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    if (surplus && site->connections > site->max_connections) {
        rumor_error_set(
            &inquiry->call.err, RUMOR_UNAVAILABLE,
            "the coordinator is at its limit of %zu connections; raise --max-connections, "
            "or its limit on open files (ulimit -n)",
            site->max_connections);
    } else if (rumor_request_admit(inquiry, verb, path) == RUMOR_OK) {
        return MHD_YES;
    }
    bool refuse_now = rumor_request_header(inquiry, MHD_HTTP_HEADER_EXPECT) ||
                      rumor_request_stated_size(inquiry) > MAX_DISCARDED_BYTES;
    return refuse_now ? rumor_reply_send(inquiry, verb, path) : MHD_YES;
}

enum MHD_Result rumor_inquiry_step(void *site, struct MHD_Connection *connection, const char *path,
                                   const char *verb, const char *version, const char *upload,
                                   size_t *upload_size, void **state)
{
    (void)version;
    rumor_inquiry *inquiry = *state;
    if (!inquiry) {
        return begin(site, connection, verb, path, state);
    }
    if (*upload_size > 0) {
        receive(inquiry, upload, *upload_size);
        *upload_size = 0;
        return inquiry->received_bytes > MAX_DISCARDED_BYTES ? MHD_NO : MHD_YES;
    }
    if (inquiry->phase == RUMOR_INQUIRY_RECEIVING) {
        start_work(inquiry);
    }
    if (inquiry->phase == RUMOR_INQUIRY_READY) {
        enum MHD_Result result = rumor_reply_send(inquiry, verb, path);
        /* A client that reads slowly holds nothing but its reply. */
        rumor_call_release(&inquiry->call);
        return result;
    }
    /* A suspended connection is never closed under us, so the inquiry outlives its call. */
    inquiry->phase = RUMOR_INQUIRY_SUSPENDED;
    inquiry->site->suspended++;
    MHD_suspend_connection(connection);
    return MHD_YES;
}

void rumor_inquiry_end(void *site, struct MHD_Connection *connection, void **state,
                       enum MHD_RequestTerminationCode reason)
{
    (void)site;
    (void)connection;
    (void)reason;
    rumor_inquiry *inquiry = *state;
    if (!inquiry) {
        return;
    }
    *state = NULL;
    inquiry->site->inquiries--;
    inquiry->site->reply_bytes -= inquiry->counted_reply_bytes;
    drop_request_body(inquiry);
    rumor_call_release(&inquiry->call);
    free(inquiry->reply.bytes);
    free(inquiry);
}
