/* Example and SequenceExample in the wire format of protocol buffers.

   Only `varint`, `take` and `expect` move through a span, and each checks its end. */

enum { NO_KIND, BYTES, FLOATS, INTS, RAW, PAYLOAD };
enum { CONTEXT = 1, SEQUENCE };
enum { FINE, FRAME, CHECKSUM, MALFORMED, WRONG_KIND, NEW_NAME, NO_MEMORY };
enum { VARINT, FIXED64, DELIMITED, FIXED32 = 5 };

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#else
#define INLINE static inline
#define LIKELY(condition) (condition)
#endif

#define TAG(number, type) ((uint64_t)(number) << 3 | (type))

typedef struct {
    const uint8_t *at, *end;
} Span;

INLINE size_t size_of(Span span) { return (size_t)(span.end - span.at); }

INLINE bool varint(Span *span, uint64_t *value) {
    if (LIKELY(span->at < span->end && (*value = *span->at) < 0x80)) {
        span->at++;
        return true;
    }
    if (LIKELY(size_of(*span) >= 2 && span->at[1] < 0x80)) {
        *value = (span->at[0] & 0x7f) | span->at[1] << 7;
        span->at += 2;
        return true;
    }
    *value = 0;
    for (int shift = 0; shift < 70 && span->at < span->end; shift += 7) {
        uint8_t byte = *span->at++;
        *value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80) return true;
    }
    return false;
}

INLINE bool take(Span *span, uint64_t size, Span *body) {
    if (!LIKELY(size <= size_of(*span))) return false;
    *body = (Span){span->at, span->at + size};
    span->at = body->end;
    return true;
}

INLINE bool next_field(Span *span, uint64_t *tag, Span *body) {
    uint64_t number;
    if (!LIKELY(varint(span, tag) && *tag >= 8)) return false;
    if (LIKELY((*tag & 7) == DELIMITED)) return varint(span, &number) && take(span, number, body);
    if ((*tag & 7) == FIXED32) return take(span, 4, body);
    if ((*tag & 7) == FIXED64) return take(span, 8, body);
    body->at = span->at;
    if ((*tag & 7) != VARINT || !varint(span, &number)) return false;
    body->end = span->at;
    return true;
}

/* Run `...` for each field of a message, with its `tag` and `body`. */
#define FOR_FIELDS(message, tag, body, ...)                              \
    for (Span body##_rest = (message); body##_rest.at < body##_rest.end;) { \
        uint64_t tag;                                                    \
        Span body;                                                       \
        if (!next_field(&body##_rest, &tag, &body)) return MALFORMED;    \
        __VA_ARGS__                                                      \
    }

typedef struct {
    const char *name;
    Py_ssize_t length;
    int section, kind;
} Wanted;

/* A hash table. Its slots hold a feature's number plus one. */
typedef struct {
    Wanted *features;
    size_t count, mask, *slots;
} Names;

/* Return the last bytes of a name: all of them if it has at most eight. */
INLINE uint64_t ending(const uint8_t *at, size_t length) {
    if (length >= 8) return load64(at + length - 8);
    if (length >= 4) return load32(at) | (uint64_t)load32(at + length - 4) << 32;
    return length ? at[0] | at[length / 2] << 8 | at[length - 1] << 16 : 0;
}

INLINE size_t *slot_of(const Names *names, int section, Span name) {
    size_t length = size_of(name);
    uint64_t end = ending(name.at, length), hash = end;
    for (size_t at = 0; at + 8 < length; at += 8) hash = hash * 31 + load64(name.at + at);
    for (hash = hash * 0x9e3779b97f4a7c15u >> 46;; hash++) {
        size_t *slot = &names->slots[hash & names->mask];
        if (!*slot) return slot;
        const Wanted *own = &names->features[*slot - 1];
        if (LIKELY(own->section == section && (size_t)own->length == length &&
                   ending((const uint8_t *)own->name, length) == end &&
                   (length <= 8 || !memcmp(own->name, name.at, length))))
            return slot;
    }
}

/* Read a field with a known tag. It saves a loop where a message has the usual form. */
INLINE bool expect(Span *span, uint8_t tag, Span *body) {
    uint64_t size;
    return LIKELY(span->at < span->end && *span->at++ == tag && varint(span, &size) &&
                  take(span, size, body));
}

/* Find the message of each wanted feature, in spans that are empty. The last of a name wins. */
INLINE int locate(Span payload, const Names *names, bool all, Span *found) {
    FOR_FIELDS(payload, section, map, {
        if (section != TAG(CONTEXT, DELIMITED) && section != TAG(SEQUENCE, DELIMITED)) continue;
        FOR_FIELDS(map, entry_tag, entry, {
            if (!LIKELY(entry_tag == TAG(1, DELIMITED))) continue;
            Span name, value, rest = entry;
            if (!LIKELY(expect(&rest, TAG(1, DELIMITED), &name) &&
                        expect(&rest, TAG(2, DELIMITED), &value) && rest.at == rest.end)) {
                name = value = (Span){entry.end, entry.end};
                FOR_FIELDS(entry, tag, body, {
                    if (tag == TAG(1, DELIMITED)) name = body;
                    if (tag == TAG(2, DELIMITED)) value = body;
                })
            }
            size_t number = *slot_of(names, (int)(section >> 3), name);
            if (number) found[number - 1] = value;
            else if (all) return NEW_NAME;
        })
    })
    return FINE;
}

/* Memory that grows. */
typedef struct {
    uint8_t *bytes;
    size_t filled, room;
} Sink;

static bool grow(Sink *sink, size_t size) {
    size_t room = 2 * (sink->room + size) + 4096;
    uint8_t *bytes = realloc(sink->bytes, room);
    if (bytes) sink->bytes = bytes, sink->room = room;
    return bytes;
}

INLINE bool pour(Sink *sink, const void *item, size_t size) {
    if (!LIKELY(size < sink->room - sink->filled) && !grow(sink, size)) return false;
    memcpy(sink->bytes + sink->filled, item, size);
    sink->filled += size;
    return true;
}

/* Count the values of one list. A sink gets its numbers, or the spans of its bytes. */
INLINE int read_list(Span list, int kind, Sink *sink, int64_t *count) {
    FOR_FIELDS(list, tag, body, {
        bool delimited = LIKELY(tag == TAG(1, DELIMITED));
        if (kind == INTS && (delimited || tag == TAG(1, VARINT))) {
            for (uint64_t value; body.at < body.end; *count += 1) {
                if (!varint(&body, &value)) return MALFORMED;
                if (sink && !pour(sink, &value, sizeof value)) return NO_MEMORY;
            }
        } else if (kind == FLOATS && (delimited || tag == TAG(1, FIXED32))) {
            if (size_of(body) % 4) return MALFORMED;
            *count += (int64_t)size_of(body) / 4;
            if (sink && !pour(sink, body.at, size_of(body))) return NO_MEMORY;
        } else if (delimited) {
            *count += kind == BYTES ? 1 : (int64_t)size_of(body);
            if (sink && !pour(sink, &body, sizeof body)) return NO_MEMORY;
        }
    })
    return FINE;
}

INLINE bool is_list(uint64_t tag) {
    return (tag & 7) == DELIMITED && tag <= TAG(INTS, DELIMITED);
}

/* Read a Feature. Its count is -1 if it has no kind. NO_KIND is wanted to learn the kind. */
static int read_any_feature(Span feature, int wanted, Sink *sink, int *kind, int64_t *count) {
    /* The lists are a oneof: a new kind drops those before it, and those of one kind join. */
    const uint8_t *start = feature.at, *field = start;
    *kind = NO_KIND;
    FOR_FIELDS(feature, tag, body, {
        if (is_list(tag) && (int)(tag >> 3) != *kind) *kind = (int)(tag >> 3), start = field;
        field = body.end;
    })
    *count = *kind ? 0 : -1;
    if (!*kind) return FINE;
    int as = wanted == RAW && *kind == BYTES ? RAW : *kind, fault = FINE;
    if (as != wanted) sink = NULL;
    FOR_FIELDS(((Span){start, feature.end}), tag, body, {
        if (is_list(tag) && (fault = read_list(body, as, sink, count))) break;
    })
    return fault ? fault : wanted && as != wanted && *count ? WRONG_KIND : FINE;
}

INLINE int read_feature(Span feature, int wanted, Sink *sink, int64_t *count) {
    Span rest = feature, list;
    int kind = wanted == RAW ? BYTES : wanted;
    *count = 0;
    if (LIKELY(expect(&rest, TAG(kind, DELIMITED), &list) && rest.at == rest.end))
        return read_list(list, wanted, sink, count);
    return read_any_feature(feature, wanted, sink, &kind, count);
}
