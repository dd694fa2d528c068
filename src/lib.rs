//! Ringbolt is a program, not a library: [`run`] is the only public item.
//!
//! Imports go only down this list of modules. `docs/architecture.md` follows a connection through them.

mod cli;
#[cfg(any(test, feature = "internals"))]
#[doc(hidden)]
pub mod internals;

mod supervisor;

mod admin;
mod lab;
mod privsep;

mod shard;

mod conn;

mod service;

mod routing;

mod file_store;
mod upstream;

mod admission;

mod transport;

mod runtime;

mod http;
mod proxy_protocol;
mod starttls;
mod tls;

mod pki;
mod telemetry;

mod config;
mod sys;
mod util;

/// Runs the command line of this process and returns its exit status.
pub fn run() -> std::process::ExitCode {
    sys::memory::fit_address_space_limit();
    cli::run()
}
