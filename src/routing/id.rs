//! Names a route of one listener.

use std::ops::Index;

/// A route, by its place in the configuration. It means nothing outside its own frontend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RouteId(u32);

impl RouteId {
    /// The listener's own service, which takes what no route claims.
    pub const LISTENER: Self = Self(0);
}

/// One value for the listener, and then one for each of its routes.
pub struct PerRoute<T>(Vec<T>);

impl<T> PerRoute<T> {
    /// Adds the value of the next route.
    pub fn push(&mut self, value: T) -> RouteId {
        self.0.push(value);
        RouteId(self.0.len() as u32 - 1)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }

    pub fn ids(&self) -> impl Iterator<Item = RouteId> + use<T> {
        (0..self.0.len() as u32).map(RouteId)
    }
}

impl<T> FromIterator<T> for PerRoute<T> {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        Self(values.into_iter().collect())
    }
}

impl<T> Index<RouteId> for PerRoute<T> {
    type Output = T;

    fn index(&self, RouteId(index): RouteId) -> &T {
        &self.0[index as usize]
    }
}
