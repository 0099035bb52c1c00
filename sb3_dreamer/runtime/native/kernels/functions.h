// Elementary functions without branches or calls, so that loops over them vectorise. All pass NaN on.

#define INLINE inline __attribute__((always_inline))

constexpr float INFINITE = __builtin_inff();

template <class To, class From>
INLINE To bits_as(From from) {
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

// Where one ?: feeds another, GCC turns them into branches and then leaves the loop unvectorised.
INLINE float chosen(bool condition, float a, float b) {
    const unsigned mask = -unsigned(condition);
    return bits_as<float>((bits_as<unsigned>(a) & mask) | (bits_as<unsigned>(b) & ~mask));
}
INLINE double chosen(bool condition, double a, double b) { return condition ? a : b; }

template <class T>
INLINE T maximum(T a, T b) {
    return chosen((a > b) | (a != a), a, b);
}

template <class T>
INLINE T minimum(T a, T b) {
    return chosen((a < b) | (a != a), a, b);
}

// e^x - 1 for |x| <= ln(2) / 2, by its Taylor series.
INLINE float small_expm1(float x) {
    const float square = x * x;
    return x + square * (1.f / 2 + x * (1.f / 6) + square * (1.f / 24 + x * (1.f / 120) + square * (1.f / 720)));
}

// e^x = 2^n e^(x - n ln 2). It is 0 below 1e-38 and infinite above 2.4e38.
INLINE float exponential(float x) {
    x = x < -88.f ? -88.f : x;
    x = x > 89.f ? 89.f : x;
    const float rounder = 12582912.f + 127;  // adding it leaves n + 127 in the lowest bits
    const float shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    const float rest = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two pieces
    return (1 + small_expm1(rest)) * bits_as<float>(bits_as<unsigned>(shifted) << 23);
}

// ln x = n ln 2 + 2 atanh((m - 1) / (m + 1)), where x = 2^n m and m is within a factor sqrt(2) of 1.
INLINE float logarithm(float x) {
    const bool is_denormal = x < 1.17549435e-38f;
    const unsigned bits = bits_as<unsigned>(chosen(is_denormal, x * 8388608.f, x));
    const int n = int(bits - 0x3f3504f3u) >> 23;
    const float m = bits_as<float>(bits - (unsigned(n) << 23)), s = (m - 1) / (m + 1), square = s * s;
    const float series = 2 * s * (1 + square * (1.f / 3 + square * (1.f / 5 + square * (1.f / 7 + square * (1.f / 9)))));
    const float result = (n - chosen(is_denormal, 23.f, 0.f)) * 0.693147181f + series;
    return chosen((x > 0) & (x < INFINITE), result, chosen(x == 0, -INFINITE, chosen(x < 0, __builtin_nanf(""), x)));
}

INLINE float magnitude(float x) { return __builtin_fabsf(x); }
INLINE float root(float x) { return __builtin_sqrtf(x); }
INLINE float with_sign(float x, float sign) { return __builtin_copysignf(x, sign); }
INLINE float exponential_minus_1(float x) { return magnitude(x) < 0.25f ? small_expm1(x) : exponential(x) - 1; }
INLINE float logarithm_of_1_plus(float x) {
    const float sum = 1 + x;
    return chosen((sum == 1) | (sum == INFINITE), x, logarithm(sum) * (x / (sum - 1)));  // the ratio undoes the rounding
}

// float64 is used only on raw sensors and counters, which are few.
INLINE double magnitude(double x) { return __builtin_fabs(x); }
INLINE double root(double x) { return __builtin_sqrt(x); }
INLINE double with_sign(double x, double sign) { return __builtin_copysign(x, sign); }
INLINE double exponential(double x) { return __builtin_exp(x); }
INLINE double logarithm(double x) { return __builtin_log(x); }
INLINE double exponential_minus_1(double x) { return __builtin_expm1(x); }
INLINE double logarithm_of_1_plus(double x) { return __builtin_log1p(x); }

template <class T>
INLINE T sigmoid(T x) {
    return 1 / (1 + exponential(-x));
}

template <class T>
INLINE T silu_slope(T x) {
    const T gate = sigmoid(x);
    return gate * (1 + x * (1 - gate));
}

template <class T>
INLINE T hyperbolic_tangent(T x) {
    const T grown = exponential_minus_1(2 * minimum(magnitude(x), T(20)));
    return with_sign(grown / (grown + 2), x);
}
