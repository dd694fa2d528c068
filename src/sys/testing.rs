//! What the unit tests of every module share.

use proptest::test_runner::{Config, RngSeed};

/// Settings for a property test that runs the same cases every time, and writes no file.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
