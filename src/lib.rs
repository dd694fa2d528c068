//! Ringbolt is a program, not a library: [`run`] is the only public item.
//!
//! Imports go only down this list of modules. `docs/architecture.md` follows a connection through them.

mod cli;
#[cfg(any(test, feature = "internals"))]
#[doc(hidden)]
pub mod internals;

mod control;
mod lab;

mod shard;

mod conn;

mod net;

mod http;
mod route;

mod tls;

mod telemetry;

mod config;

mod sys;

/// Runs the command line of this process and returns its exit status.
pub fn run() -> std::process::ExitCode {
    cli::run()
}
