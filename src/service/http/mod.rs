//! Answers HTTP requests. Start reading at [`steps`], which shows a request's way in one function.
//!
//! ```text
//!  versions ─► Client ─► route ─► guards ─► rewrite ─► handlers ─┬─ files, respond, redirect
//!                ▲                                               └─ proxy ─► Backend
//!                └─────────────────── filters ◄──────────────────┘
//! ```
//!
//! | Type | What it is |
//! |---|---|
//! | [`Session`] | What the requests of one connection have in common |
//! | [`exchange::Exchange`] | One request, from its head to its line in the log |
//! | [`client::Client`] | The client's side of that request, which each of the [`versions`] implements |
//! | [`filters::Filtered`] | A `Client` behind the reply filters. A handler has no other way to the client |
//! | [`error::RequestError`] | Why a step has stopped the request, and what the client is told |
//! | [`handlers::Answered`] | How a request has ended that did not fail |
//! | [`paused::PausedRequest`] | A request whose reply has paused, so that its connection can move to a new process |
//! | [`window::WindowMemory`] | The memory by which one HTTP/2 stream's window has grown |

mod challenge;
mod client;
mod error;
mod exchange;
mod filters;
mod grpc;
mod guards;
pub mod handlers;
mod paused;
mod report;
mod rewrite;
mod route;
mod session;
mod steps;
pub mod versions;
mod window;

pub use session::Session;
