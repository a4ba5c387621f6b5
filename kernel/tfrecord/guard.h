/* To touch a map whose file has shrunk, or whose disk has failed, raises SIGBUS. While the kernel
   reads, that signal ends the reading and not the process. */

#include <stdbool.h>

#ifdef _WIN32
static void raise_guard(void) {}
static void lower_guard(void) {}

static bool guarded(void (*work)(void *), void *job) {
    work(job);
    return true;
}
#else
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

static _Thread_local sigjmp_buf *volatile way_out;
static struct sigaction usual_action;
static pthread_mutex_t guard_lock = PTHREAD_MUTEX_INITIALIZER;
static int guards;

static void on_bus_error(int number) {
    if (way_out) siglongjmp(*way_out, 1);
    sigaction(number, &usual_action, NULL);
    raise(number);
}

static void raise_guard(void) {
    struct sigaction action = {.sa_handler = on_bus_error, .sa_flags = SA_NODEFER};
    pthread_mutex_lock(&guard_lock);
    if (!guards++) sigaction(SIGBUS, &action, &usual_action);
    pthread_mutex_unlock(&guard_lock);
}

static void lower_guard(void) {
    pthread_mutex_lock(&guard_lock);
    if (!--guards) sigaction(SIGBUS, &usual_action, NULL);
    pthread_mutex_unlock(&guard_lock);
}

/* Do `work`, and tell whether it ran to its end. */
static bool guarded(void (*work)(void *), void *job) {
    sigjmp_buf here;
    if (sigsetjmp(here, 0)) {
        way_out = NULL;
        return false;
    }
    way_out = &here;
    work(job);
    way_out = NULL;
    return true;
}
#endif
