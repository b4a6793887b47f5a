//! Extracts the host name from a `ToSocketAddrs`. The trait itself gives no access to the name: it
//! passes it straight to libc's resolver.

/// An address as text, which a resolver may have to look up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostName<'a> {
    /// `host:port`.
    Joined(&'a str),
    /// A host and a port.
    Apart(&'a str, u16),
}

/// The text in `address`, if that is one of std's types that hold a name, or a reference to one.
pub fn host_name<T: ?Sized>(address: &T) -> Option<HostName<'_>> {
    macro_rules! look_at {
        ($($kind:ty),+ => |$found:pat_param| $name:expr) => {$(
            if typeid::of::<&T>() == typeid::of::<&$kind>() {
                // SAFETY: The two types differ in their lifetimes at most. Every type listed below
                // is covariant in its lifetimes, and the result lives no longer than `address`
                // does.
                let $found: &$kind = unsafe { std::mem::transmute_copy(&address) };
                return Some($name);
            }
        )+};
    }
    look_at!(str, &str, &&str, &&&str, String, &String, &&String => |text| HostName::Joined(text));
    look_at!((&str, u16), &(&str, u16), &&(&str, u16), (String, u16), &(String, u16), &&(String, u16)
        => |(host, port)| HostName::Apart(host, *port));
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_found_in_each_form_and_nothing_else_is_taken_for_it() {
        let owned = String::from("a:1");
        let (text, pair) = (owned.as_str(), (owned.clone(), 2));
        for found in [
            host_name(text),
            host_name(&text),
            host_name(&&text),
            host_name(&owned),
            host_name(&&owned),
        ] {
            assert_eq!(found, Some(HostName::Joined("a:1")));
        }
        let borrowed = (text, 2_u16);
        for found in [host_name(&borrowed), host_name::<&(String, u16)>(&&pair)] {
            assert_eq!(found, Some(HostName::Apart("a:1", 2)));
        }
        assert_eq!(host_name(text.as_bytes()), None);
        assert_eq!(host_name(&(text, 2_u32)), None);
    }
}
