/* The part of libjpeg's interface that the kernel uses, in its version 6.2.
 *
 * The kernel is built without libjpeg, and jpeg.py finds the library at run time. The library
 * refuses a caller whose version, or whose size of `Jpeg`, differs from its own. Members that the
 * kernel does not touch are declared only for their sizes. */

#include <stdint.h>

enum { JPEG_VERSION = 62, JPEG_GREY = 1, JPEG_RGB = 2, JPEG_TABLES = 4, JPEG_MOST_BLOCKS = 10 };

typedef struct Jpeg Jpeg;

typedef struct {
    void (*error_exit)(Jpeg *);
    void (*emit_message)(Jpeg *, int level);
    void *rest[40];
} JpegErrors;

typedef struct {
    const uint8_t *next_input_byte;
} JpegSource;

typedef struct {
    uint8_t counts[17]; /* how many codes have each length */
    uint8_t symbols[256];
} JpegCodes;

typedef struct {
    int id, index, sampling[2], quant_tbl_no, dc_tbl_no, ac_tbl_no;
} JpegComponent;

/* This one is from jpegint.h, so jpeg.py takes only releases in which it is known to start so. */
typedef struct {
    void (*start_pass)(Jpeg *);
    int (*decode_mcu)(Jpeg *, int16_t **blocks);
} JpegEntropy;

struct Jpeg {
    JpegErrors *err;
    void *mem, *progress, *client_data;
    int is_decompressor, global_state;
    JpegSource *src;
    unsigned image_width, image_height;
    int num_components, jpeg_color_space, out_color_space;
    unsigned scale_num, scale_denom;
    double output_gamma;
    int options[12];
    unsigned output_width, output_height;
    int out_color_components, output_components, rec_outbuf_height, actual_number_of_colors;
    void *colormap;
    unsigned progress_counts[5];
    void *coef_bits, *quant_tbl_ptrs[JPEG_TABLES];
    JpegCodes *dc_huff_tbl_ptrs[JPEG_TABLES], *ac_huff_tbl_ptrs[JPEG_TABLES];
    int data_precision;
    void *comp_info;
    int progressive_mode, arith_code;
    uint8_t arith_tables[48];
    unsigned restart_interval;
    int marker_facts[6];
    void *marker_list;
    int max_h_samp_factor, sampling_facts[3];
    void *sample_range_limit;
    int comps_in_scan;
    JpegComponent *cur_comp_info[4];
    unsigned MCUs_per_row, MCU_rows_in_scan;
    int blocks_in_MCU, MCU_membership[JPEG_MOST_BLOCKS], spectral_facts[4], unread_marker;
    void *modules_before[6];
    JpegEntropy *entropy;
    void *modules_after[4];
};

/* In the order of `_FUNCTIONS` in jpeg.py. */
typedef struct {
    JpegErrors *(*std_error)(JpegErrors *);
    void (*create)(Jpeg *, int version, size_t size);
    void (*mem_src)(Jpeg *, const uint8_t *, unsigned long);
    int (*read_header)(Jpeg *, int require_image);
    int (*has_multiple_scans)(Jpeg *);
    int (*start)(Jpeg *);
    void (*crop_scanline)(Jpeg *, unsigned *left, unsigned *width);
    unsigned (*skip_scanlines)(Jpeg *, unsigned);
    unsigned (*read_scanlines)(Jpeg *, uint8_t **, unsigned);
    int (*finish)(Jpeg *);
    void (*destroy)(Jpeg *);
} JpegLibrary;
