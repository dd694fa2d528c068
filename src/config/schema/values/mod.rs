//! The kinds of value that the native file holds. Each checks itself, so an error points at its line.

mod forms;
mod numbers;
mod paths;
mod rate;
mod simple;
mod texts;

pub use forms::{OrOff, Parsed, Spelled, Switch, TextOrTable, Value, optional};
pub use numbers::{Bytes, Count, Delay, DelayOrNever, Period, TicketPeriod};
pub use paths::{ExactPath, MethodName, NewPath, RedirectTarget, RoutePath};
pub use rate::Rate;
pub use simple::{PathOrDash, SendProxyValue, StarttlsValue};
pub use texts::{FRAMING_HEADERS, ListenAddress, Network, PassedHeader, RouteName, WireText};
