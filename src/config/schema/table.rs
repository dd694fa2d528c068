//! The macros that turn a list of keys into a table of the file, and into the settings that it stands for.

use super::need::Need;

/// A table of the native file. Each key is `None` unless it is written there.
pub trait Table: Default + PartialEq {
    /// Takes the keys that are not set from `other`.
    fn or(self, other: Self) -> Self;

    /// Leaves out the keys that have the same value in `implied`.
    fn without(self, implied: &Self) -> Self;

    fn has(&self, key: &str) -> bool;

    fn remove(&mut self, key: &str);

    /// The keys that can be useless, set or not.
    const NEEDS: &[(&str, Need)];

    fn unless_empty(self) -> Option<Self> {
        (self != Self::default()).then_some(self)
    }
}

/// Declares a [`Table`], whose keys are written in the order of their declaration.
macro_rules! table {
    (
        $(#[$attribute:meta])*
        pub struct $table:ident { $($(#[$key_attribute:meta])* $key:ident: $kind:ty $(=> $need:ident)?,)* }
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Default, PartialEq, serde::Deserialize, serde::Serialize)]
        #[serde(deny_unknown_fields)]
        pub struct $table {
            $($(#[$key_attribute])* pub $key: Option<$kind>,)*
        }

        impl $crate::config::schema::Table for $table {
            fn or(self, other: Self) -> Self {
                Self { $($key: self.$key.or(other.$key),)* }
            }

            fn without(self, implied: &Self) -> Self {
                Self { $($key: self.$key.filter(|value| Some(value) != implied.$key.as_ref()),)* }
            }

            fn has(&self, key: &str) -> bool {
                match key {
                    $(stringify!($key) => self.$key.is_some(),)*
                    _ => false,
                }
            }

            fn remove(&mut self, key: &str) {
                match key {
                    $(stringify!($key) => self.$key = None,)*
                    _ => {}
                }
            }

            const NEEDS: &[(&str, $crate::config::schema::Need)] =
                &[$($((stringify!($key), $crate::config::schema::Need::$need),)?)*];
        }
    };
}
pub(super) use table;

/// Declares a struct of settings with its defaults, and the table that it is read from and written to.
///
/// Each entry of the struct is both a field and a key. `fields` are further fields, which the reader works out.
/// `keys_before` and `keys_after` are the further keys that it works them out from, by their place in written files.
macro_rules! settings {
    (
        $(#[$attribute:meta])*
        pub struct $name:ident in $table:ident {
            $($(#[$doc:meta])* $key:ident: $type:ty as $kind:ty = $default:expr $(=> $need:ident)?,)*
        }
        $(fields { $($(#[$field_doc:meta])* pub $field:ident: $field_type:ty = $field_default:expr,)* })?
        $(keys_before { $($before:tt)* })*
        $(keys_after { $($after:tt)* })*
    ) => {
        $(#[$attribute])*
        pub struct $name {
            $($(#[$doc])* pub $key: $type,)*
            $($($(#[$field_doc])* pub $field: $field_type,)*)?
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($key: $default,)* $($($field: $field_default,)*)? }
            }
        }

        $crate::config::schema::table::table! {
            #[doc = concat!("The keys of [`", stringify!($name), "`].")]
            pub struct $table { $($($before)*)* $($key: $kind $(=> $need)?,)* $($($after)*)* }
        }

        impl $table {
            /// Reads the keys that are settings by themselves. The other fields get their defaults.
            pub fn read(&self, folder: &std::path::Path) -> $name {
                let mut settings = $name::default();
                $(if let Some(value) = &self.$key {
                    settings.$key = $crate::config::schema::values::Value::read(value, folder).into();
                })*
                settings
            }

            /// Writes the keys that are settings by themselves, also where they have their defaults.
            pub fn write(settings: &$name) -> anyhow::Result<Self> {
                let mut table = Self::default();
                $(table.$key = $crate::config::schema::values::optional::<$kind>(&settings.$key.clone().into())?;)*
                Ok(table)
            }
        }
    };
}
pub(super) use settings;

/// Declares the settings of a service, a listener and a route, and gives the last two the keys of the first. serde's
/// `flatten` would do this, but it loses line numbers and lets unknown keys pass.
macro_rules! listener_settings {
    (
        $(#[$service_attribute:meta])*
        pub struct $service:ident in $service_keys:ident {
            $($(#[$doc:meta])* $key:ident: $type:ty as $kind:ty = $default:expr $(=> $need:ident)?,)*
        }
        fields $service_fields:tt
        keys_before { $($other:ident: $other_kind:ty $(=> $other_need:ident)?,)* }

        $(#[$listener_attribute:meta])*
        pub struct $listener:ident in $listener_table:ident $listener_settings:tt
        fields $listener_fields:tt
        keys_before $listener_before:tt
        keys_after $listener_after:tt

        $(#[$route_attribute:meta])*
        pub struct $route:ident in $route_table:ident $route_settings:tt
        fields $route_fields:tt
    ) => {
        $crate::config::schema::table::settings! {
            $(#[$service_attribute])*
            pub struct $service in $service_keys { $($(#[$doc])* $key: $type as $kind = $default $(=> $need)?,)* }
            fields $service_fields
            keys_before { $($other: $other_kind $(=> $other_need)?,)* }
        }

        $crate::config::schema::table::settings! {
            $(#[$listener_attribute])*
            pub struct $listener in $listener_table $listener_settings
            fields $listener_fields
            keys_before $listener_before
            keys_before { $($other: $other_kind $(=> $other_need)?,)* $($key: $kind $(=> $need)?,)* }
            keys_after $listener_after
        }

        $crate::config::schema::table::settings! {
            $(#[$route_attribute])*
            pub struct $route in $route_table $route_settings
            fields $route_fields
            keys_after { $($other: $other_kind $(=> $other_need)?,)* $($key: $kind $(=> $need)?,)* }
        }

        listener_settings!(@access $listener_table $service_keys $($other)* $($key)*);
        listener_settings!(@access $route_table $service_keys $($other)* $($key)*);
    };
    (@access $table:ident $service_keys:ident $($key:ident)*) => {
        impl $table {
            pub fn service_keys(&self) -> $service_keys {
                $service_keys { $($key: self.$key.clone(),)* }
            }

            pub fn with_service_keys(self, keys: $service_keys) -> Self {
                Self { $($key: keys.$key,)* ..self }
            }
        }
    };
}
pub(super) use listener_settings;
