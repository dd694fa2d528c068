//! Decodes the Huffman code (RFC 7541, section 5.2 and appendix B).
//!
//! The code is canonical: codes of one length are consecutive, in the order of their symbols. So the lengths define it.

/// This has the length of each byte's code, and then that of the end-of-string symbol.
const LENGTHS: [u8; 257] = [
    13, 23, 28, 28, 28, 28, 28, 28, 28, 24, 30, 28, 28, 30, 28, 28, 28, 28, 28, 28, 28, 28, 30, 28, 28, 28, 28, 28, 28,
    28, 28, 28, 6, 10, 10, 12, 13, 6, 8, 11, 10, 10, 8, 11, 8, 6, 6, 6, 5, 5, 5, 6, 6, 6, 6, 6, 6, 6, 7, 8, 15, 6, 12,
    10, 13, 6, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 8, 7, 8, 13, 19, 13, 14, 6, 15, 5, 6,
    5, 6, 5, 6, 6, 6, 5, 7, 7, 6, 6, 6, 5, 6, 7, 6, 5, 5, 6, 7, 7, 7, 7, 7, 15, 11, 14, 13, 28, 20, 22, 20, 20, 22, 22,
    22, 23, 22, 23, 23, 23, 23, 23, 24, 23, 24, 24, 22, 23, 24, 23, 23, 23, 23, 21, 22, 23, 22, 23, 23, 24, 22, 21, 20,
    22, 22, 23, 23, 21, 23, 22, 22, 24, 21, 22, 23, 23, 21, 21, 22, 21, 23, 22, 23, 23, 20, 22, 22, 22, 23, 22, 22, 23,
    26, 26, 20, 19, 22, 23, 22, 25, 26, 26, 26, 27, 27, 26, 24, 25, 19, 21, 26, 27, 27, 26, 27, 24, 21, 21, 26, 26, 28,
    27, 27, 27, 20, 24, 20, 21, 22, 21, 21, 23, 22, 22, 25, 25, 24, 24, 26, 23, 26, 27, 26, 26, 27, 27, 27, 27, 27, 28,
    27, 27, 27, 27, 27, 26, 30,
];
const MAX_LENGTH: usize = 30;

struct Code {
    /// The symbols in the order of their codes.
    symbols: [u16; 257],
    /// For each length, its first code, and that code's place in `symbols`.
    first: [(u32, u16); MAX_LENGTH + 2],
    /// For each byte, the symbol and the length of the code that it starts with. The length is zero for a longer code.
    short: [(u8, u8); 256],
}

static CODE: Code = {
    let mut code = Code { symbols: [0; 257], first: [(0, 0); MAX_LENGTH + 2], short: [(0, 0); 256] };
    let (mut next, mut place, mut length) = (0u32, 0, 1);
    while length <= MAX_LENGTH + 1 {
        next <<= 1;
        code.first[length] = (next, place as u16);
        let mut symbol = 0;
        while symbol < LENGTHS.len() {
            if LENGTHS[symbol] as usize == length {
                code.symbols[place] = symbol as u16;
                let mut suffix = 0;
                while length <= 8 && suffix < 1 << (8 - length) {
                    code.short[((next as usize) << (8 - length)) + suffix] = (symbol as u8, length as u8);
                    suffix += 1;
                }
                next += 1;
                place += 1;
            }
            symbol += 1;
        }
        length += 1;
    }
    code
};

/// Appends the text. It fails on the end-of-string symbol, and on padding other than up to seven ones.
pub fn decode(mut input: &[u8], out: &mut Vec<u8>) -> Option<()> {
    out.reserve(input.len() * 8 / 5);
    // The next bits are at the top of `bits`.
    let (mut bits, mut count) = (0u64, 0);
    loop {
        while count <= 56
            && let Some(&byte) = input.split_off_first()
        {
            bits |= u64::from(byte) << (56 - count);
            count += 8;
        }
        let (symbol, length) = match CODE.short[(bits >> 56) as usize] {
            (_, 0) => long_code(bits),
            (symbol, length) => (symbol.into(), length.into()),
        };
        if length > count {
            return (count < 8 && bits.leading_ones() == count).then_some(());
        }
        out.push(symbol.try_into().ok()?);
        bits <<= length;
        count -= length;
    }
}

fn long_code(bits: u64) -> (u16, u32) {
    let found = (9..=MAX_LENGTH).find_map(|length| {
        let (first, place) = CODE.first[length];
        let place = u64::from(place) + (bits >> (64 - length)) - u64::from(first);
        (place < CODE.first[length + 1].1.into()).then(|| (CODE.symbols[place as usize], length as u32))
    });
    found.expect("every run of 30 bits starts with a code")
}
