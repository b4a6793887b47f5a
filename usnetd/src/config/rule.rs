//! Values.

use std::path::PathBuf;

use usnet_packet::Cidr;

pub(super) use crate::permits::Rule;

/// An endpoint that is there from the start, for a program that knows nothing of usnetd.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Static {
    pub(crate) interface: String,
    pub(crate) rules: Vec<Rule>,
    /// Where its Unix socket is. Without one it is a netmap pipe.
    pub(crate) socket: Option<PathBuf>,
}

/// Reads an interface's name.
pub(super) fn interface(text: &str) -> Result<String, String> {
    let name = text.trim();
    let is_barred = |letter: char| letter.is_whitespace() || "/:".contains(letter);
    if !(1..16).contains(&name.len()) || name.contains(is_barred) {
        return Err(format!(
            "{name:?} is not an interface's name: 1 to 15 bytes, with no space, slash or colon"
        ));
    }
    Ok(name.into())
}

impl Static {
    /// The id of the option that makes such an endpoint.
    pub(super) fn option(&self) -> &'static str {
        match self.socket {
            Some(_) => "static_sockets",
            None => "static_pipes",
        }
    }

    pub(super) fn pipe(text: &str) -> Result<Self, String> {
        let (interface, rules) = text
            .split_once(':')
            .ok_or("expected an interface and rules, as in eth0:tcp:80,udp:53")?;
        let rules = rules.split(',').map(str::parse).collect::<Result<_, _>>()?;
        Ok(Self {
            interface: self::interface(interface)?,
            rules,
            socket: None,
        })
    }

    pub(super) fn socket(text: &str) -> Result<Self, String> {
        let split = text.split_once('@').filter(|(_, path)| !path.is_empty());
        let (rules, path) =
            split.ok_or("expected a path after the rules, as in eth0:udp:53@/run/dns.frames")?;
        Ok(Self {
            socket: Some(path.trim().into()),
            ..Self::pipe(rules)?
        })
    }
}

/// Reads `USER@CIDR`: the addresses that a user's endpoints may have as their own.
pub(super) fn leave(text: &str) -> Result<(String, Cidr), String> {
    let split = text.rsplit_once('@').filter(|(user, _)| !user.is_empty());
    let (user, addresses) =
        split.ok_or("expected a user and addresses, as in web@198.51.100.80")?;
    Ok((user.trim().into(), addresses.trim().parse()?))
}

/// Reads a value that may have spaces around it, as in a list.
pub(crate) fn trimmed<T: std::str::FromStr<Err: ToString>>(text: &str) -> Result<T, String> {
    text.trim()
        .parse()
        .map_err(|error: T::Err| error.to_string())
}
