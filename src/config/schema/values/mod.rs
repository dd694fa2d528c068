//! The kinds of value that the native file holds. Each checks itself, so an error points at its line.

mod forms;
mod numbers;
mod simple;
mod texts;

pub use forms::{Parsed, Spelled, Switch, TextOrTable, Value, optional};
pub use numbers::{Bytes, Count, Delay, DelayOrNever, Period, TicketPeriod};
pub use simple::{PathOrDash, SendProxyValue};
pub use texts::{FRAMING_HEADERS, ListenAddress, Network, PassedHeader, Redirect, RouteName, RoutePath, WireText};
