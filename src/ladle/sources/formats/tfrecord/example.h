/* Example and SequenceExample in the wire format of protocol buffers.

   Only `varint` and `take` move through a span, and both check its end. */

enum { NO_KIND, BYTES, FLOATS, INTS, RAW, PAYLOAD };
enum { CONTEXT = 1, SEQUENCE };
enum { FINE, FRAME, CHECKSUM, MALFORMED, WRONG_KIND, NEW_NAME };
enum { VARINT, FIXED64, DELIMITED, FIXED32 = 5 };

#define TAG(number, type) ((uint64_t)(number) << 3 | (type))

typedef struct {
    const uint8_t *at, *end;
} Span;

static inline size_t size_of(Span span) { return (size_t)(span.end - span.at); }

static inline bool varint(Span *span, uint64_t *value) {
    if (span->at < span->end && (*value = *span->at) < 0x80) {
        span->at++;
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

static inline bool take(Span *span, uint64_t size, Span *body) {
    if (size > size_of(*span)) return false;
    *body = (Span){span->at, span->at + size};
    span->at = body->end;
    return true;
}

static inline bool next_field(Span *span, uint64_t *tag, Span *body) {
    uint64_t number;
    if (!varint(span, tag) || *tag < 8) return false;
    if ((*tag & 7) == DELIMITED) return varint(span, &number) && take(span, number, body);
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

static inline size_t *slot_of(const Names *names, int section, Span name) {
    size_t hash = (size_t)section, length = size_of(name);
    for (size_t at = 0; at < length; at++) hash = hash * 33 + name.at[at];
    for (;; hash++) {
        size_t *slot = &names->slots[hash & names->mask];
        if (!*slot) return slot;
        const Wanted *feature = &names->features[*slot - 1];
        if (feature->section == section && (size_t)feature->length == length &&
            !memcmp(feature->name, name.at, length))
            return slot;
    }
}

/* Find the message of each wanted feature. The last of a name wins. */
static inline int locate(Span payload, const Names *names, bool all, Span *found, size_t stride) {
    FOR_FIELDS(payload, section, map, {
        if (section != TAG(CONTEXT, DELIMITED) && section != TAG(SEQUENCE, DELIMITED)) continue;
        FOR_FIELDS(map, entry_tag, entry, {
            if (entry_tag != TAG(1, DELIMITED)) continue;
            Span name = {entry.end, entry.end}, value = name;
            FOR_FIELDS(entry, tag, body, {
                if (tag == TAG(1, DELIMITED)) name = body;
                if (tag == TAG(2, DELIMITED)) value = body;
            })
            size_t number = *slot_of(names, (int)(section >> 3), name);
            if (number) found[(number - 1) * stride] = value;
            else if (all) return NEW_NAME;
        })
    })
    return FINE;
}

/* Where values go. A map can change between counting and filling, so the room is checked. */
typedef struct {
    uint8_t *at;
    PyObject *list;
    size_t filled, room;
} Sink;

static inline bool pour(Sink *sink, const void *from, size_t size) {
    if (size > sink->room - sink->filled) return false;
    memcpy(sink->at + sink->filled, from, size);
    sink->filled += size;
    return true;
}

static inline bool pour_object(Sink *sink, Span value) {
    if (sink->filled == sink->room) return false;
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size_of(value));
    /* The list owns it before the copy, which a bus error may cut short. */
    if (!bytes || PyList_SetItem(sink->list, (Py_ssize_t)sink->filled++, bytes)) return false;
    memcpy(PyBytes_AsString(bytes), value.at, size_of(value));
    return true;
}

/* Count the values of one list, and pour them into the sink if there is one. */
static inline int read_list(Span list, int kind, Sink *sink, int64_t *count) {
    FOR_FIELDS(list, tag, body, {
        bool delimited = tag == TAG(1, DELIMITED);
        if (kind == BYTES && delimited) {
            *count += 1;
            if (sink && !pour_object(sink, body)) return FRAME;
        } else if (kind == INTS && (delimited || tag == TAG(1, VARINT))) {
            for (uint64_t value; body.at < body.end; *count += 1) {
                if (!varint(&body, &value)) return MALFORMED;
                if (sink && !pour(sink, &value, sizeof value)) return FRAME;
            }
        } else if (delimited || (kind == FLOATS && tag == TAG(1, FIXED32))) {
            if (kind == FLOATS && size_of(body) % 4) return MALFORMED;
            *count += (int64_t)(kind == FLOATS ? size_of(body) / 4 : size_of(body));
            if (sink && !pour(sink, body.at, size_of(body))) return FRAME;
        }
    })
    return FINE;
}

static inline bool is_list(uint64_t tag) {
    return (tag & 7) == DELIMITED && tag <= TAG(INTS, DELIMITED);
}

/* Read a Feature. Its count is -1 if it has no kind. NO_KIND is wanted to learn the kind. */
static inline int read_feature(Span feature, int wanted, Sink *sink, int *kind, int64_t *count) {
    /* The lists are a oneof: a new kind drops those before it, and those of one kind join. */
    const uint8_t *start = feature.at, *field = start;
    Span only = feature;
    int lists = 0;
    *kind = NO_KIND;
    FOR_FIELDS(feature, tag, body, {
        if (is_list(tag)) {
            if ((int)(tag >> 3) != *kind) *kind = (int)(tag >> 3), start = field, lists = 0;
            only = body, lists++;
        }
        field = body.end;
    })
    *count = lists ? 0 : -1;
    if (!lists) return FINE;
    int as = wanted == RAW && *kind == BYTES ? RAW : *kind, fault = FINE;
    if (as != wanted) sink = NULL;
    if (lists == 1) fault = read_list(only, as, sink, count);
    else FOR_FIELDS(((Span){start, feature.end}), tag, body, {
        if (is_list(tag) && (fault = read_list(body, as, sink, count))) break;
    })
    return fault ? fault : wanted && as != wanted && *count ? WRONG_KIND : FINE;
}
