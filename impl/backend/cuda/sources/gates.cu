// For any element type.

KERNEL where_positive(i64 count, const real* gate, const real* values, real* out) {
    FOR_EACH(i, count) out[i] = gated(gate[i], values[i]);
}
