// A thread writes one element of a plane of `writes`, and reads some of a plane of `reads`.
// `table` is (taps, writes): the places that it reads, or -1.

#define FOR_EACH_PLACE(place, i) \
    for (i64 tap = 0, place; tap < taps; tap++) \
        if ((place = table[tap * writes + (i) % writes]) >= 0)

KERNEL average(
    i64 count, i64 reads, i64 writes, i64 taps, const int* table,
    const real* images, const real* divisors, real* out
) {
    FOR_EACH(i, count) {
        real total = 0;
        FOR_EACH_PLACE(place, i) total += images[i / writes * reads + place];
        out[i] = total / divisors[i % writes];
    }
}

KERNEL share_out(
    i64 count, i64 reads, i64 writes, i64 taps, const int* table,
    const real* grad, const real* divisors, const real* gate, real* out
) {
    FOR_EACH(i, count) {
        real total = 0;
        FOR_EACH_PLACE(place, i) total += grad[i / writes * reads + place] / divisors[place];
        out[i] = gate ? gated(gate[i], total) : total;
    }
}

KERNEL find_peaks(
    i64 count, i64 reads, i64 writes, i64 taps, const int* table,
    const real* images, real* peaks, int* places
) {
    FOR_EACH(i, count) {
        real peak = (real)MINUS_INFINITY;
        int best = -1;
        FOR_EACH_PLACE(place, i) {
            real value = images[i / writes * reads + place];
            if (value > peak || value != value || best < 0) {  // NaN wins, as in torch
                peak = value;
                best = (int)place;
            }
        }
        peaks[i] = peak;
        places[i] = best;
    }
}

KERNEL gather_from_peaks(
    i64 count, i64 reads, i64 writes, i64 taps, const int* table,
    const real* grad, const int* places, real* out
) {
    FOR_EACH(i, count) {
        real total = 0;
        FOR_EACH_PLACE(place, i) {
            i64 output = i / writes * reads + place;
            if (places[output] == i % writes) total += grad[output];
        }
        out[i] = total;
    }
}
