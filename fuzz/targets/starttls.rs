#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ringbolt::internals::fuzz::starttls(bytes));
