//! What a command of any of the protocols leads to.

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// The client's next bytes are needed.
    Continue,
    /// The handshake follows. Whatever is left of the input is its start.
    StartTls,
    /// This is a request to cancel a query, which PostgreSQL's clients before 17 only ever send in the clear.
    Cancel(Vec<u8>),
    Quit,
    Refuse(&'static str),
}

/// What one command gets.
pub struct Answer {
    pub taken: usize,
    pub reply: Vec<u8>,
    pub step: Step,
}
