//! `cargo bench --features internals`

use divan::Bencher;
use ringbolt::internals::hot_paths;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    divan::main();
}

#[divan::bench]
fn seal_and_open_ticket(bencher: Bencher) {
    bencher.bench_local(hot_paths::seal_and_open_ticket());
}

#[divan::bench(args = [1, 10_000])]
fn choose_certificate(bencher: Bencher, among: usize) {
    bencher.bench_local(hot_paths::choose_certificate(among));
}

#[divan::bench(args = [1, 10_000])]
fn choose_route(bencher: Bencher, among: usize) {
    bencher.bench_local(hot_paths::choose_route(among));
}

#[divan::bench]
fn parse_proxy_header(bencher: Bencher) {
    bencher.bench_local(hot_paths::parse_proxy_header());
}

#[divan::bench]
fn answer_request(bencher: Bencher) {
    bencher.bench_local(hot_paths::answer_request());
}

#[divan::bench]
fn full_handshake(bencher: Bencher) {
    bencher.bench_local(hot_paths::handshake(false));
}

#[divan::bench]
fn resumed_handshake(bencher: Bencher) {
    bencher.bench_local(hot_paths::handshake(true));
}
