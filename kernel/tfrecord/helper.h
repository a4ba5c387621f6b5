/* One thread that runs errands ahead of their need. It never takes the GIL, and it ends when idle.

   Python's own threads would cost more in hand-overs than a batch takes to parse. */

enum { KEPT, WAITING, BUSY, DONE };

typedef struct Errand {
    void (*work)(void *);
    void *job;
    int state;
    struct Errand *next;
} Errand;

#ifdef _WIN32
static void set_up_helper(void) {}
static void hand_over(Errand *errand, void (*work)(void *), void *job) {}
#else
#include <pthread.h>
#include <time.h>

enum { IDLE_SECONDS = 1 };

static pthread_mutex_t queue_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t handed = PTHREAD_COND_INITIALIZER, done = PTHREAD_COND_INITIALIZER;
static Errand *queue;
static bool serving, busy;

static void *serve(void *unused) {
    pthread_mutex_lock(&queue_lock);
    for (struct timespec until; queue;) {
        Errand *errand = queue;
        queue = errand->next, errand->state = BUSY, busy = true;
        pthread_mutex_unlock(&queue_lock);
        raise_guard();
        errand->work(errand->job);
        lower_guard();
        pthread_mutex_lock(&queue_lock);
        errand->state = DONE, busy = false;
        pthread_cond_broadcast(&done);
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_sec += IDLE_SECONDS;
        while (!queue && !pthread_cond_timedwait(&handed, &queue_lock, &until)) continue;
    }
    serving = false;
    pthread_mutex_unlock(&queue_lock);
    return NULL;
}

/* If no thread can be started, the errand waits until it is taken back. */
static void hand_over(Errand *errand, void (*work)(void *), void *job) {
    pthread_t thread;
    Errand **end = &queue;
    *errand = (Errand){work, job, WAITING, NULL};
    pthread_mutex_lock(&queue_lock);
    while (*end) end = &(*end)->next;
    *end = errand;
    if (!serving && (serving = !pthread_create(&thread, NULL, serve, NULL))) pthread_detach(thread);
    pthread_mutex_unlock(&queue_lock);
    pthread_cond_signal(&handed);
}

/* A child must inherit neither a held lock nor a half-done errand. */
static void before_fork(void) {
    pthread_mutex_lock(&queue_lock);
    while (busy) pthread_cond_wait(&done, &queue_lock);
    pthread_mutex_lock(&guard_lock);
}

static void after_fork(void) {
    pthread_mutex_unlock(&guard_lock);
    pthread_mutex_unlock(&queue_lock);
}

static void in_child(void) {
    serving = false;
    pthread_cond_init(&handed, NULL);
    pthread_cond_init(&done, NULL);
    after_fork();
}

static void set_up_helper(void) {
    static bool ready;
    if (!ready) ready = !pthread_atfork(before_fork, after_fork, in_child);
}
#endif

static bool is_under_way(const Errand *errand) {
#ifndef _WIN32
    pthread_mutex_lock(&queue_lock);
    bool under_way = errand->state == BUSY;
    pthread_mutex_unlock(&queue_lock);
    return under_way;
#else
    return false;
#endif
}

/* Wait for an errand if it is under way. Return whether the caller is to do it now. */
static bool take_back(Errand *errand) {
#ifndef _WIN32
    pthread_mutex_lock(&queue_lock);
    if (errand->state == WAITING) {
        Errand **place = &queue;
        while (*place != errand) place = &(*place)->next;
        *place = errand->next, errand->state = KEPT;
    }
    while (errand->state == BUSY) pthread_cond_wait(&done, &queue_lock);
    pthread_mutex_unlock(&queue_lock);
#endif
    bool kept = errand->state == KEPT;
    errand->state = DONE;
    return kept;
}
