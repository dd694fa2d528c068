//! Arguments and dispatch, one file a command.

use std::process::ExitCode;

use clap::Parser;

/// A TLS terminator for Linux, on io_uring and kernel TLS.
#[derive(Parser)]
#[command(name = "ringbolt", version)]
struct Cli {}

pub fn run() -> ExitCode {
    Cli::parse();
    ExitCode::SUCCESS
}
