//! A PostgreSQL URL, checked part by part.
//!
//! The driver would misread some parts, and log those that it does not know with their values.

use url::Url;

/// What the driver reads, beside the parameters that have a check of their own.
const KNOWN: &[&str] = &[
    "application_name",
    "dbname",
    "hostaddr",
    "options",
    "password",
    "statement-cache-capacity",
    "user",
];
const FILES: &[&str] =
    &["sslrootcert", "ssl-root-cert", "ssl-ca", "sslcert", "ssl-cert", "sslkey", "ssl-key"];
const SSL_MODES: &[&str] = &["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];

#[derive(Default)]
pub(crate) struct PostgresUrl {
    /// With only the parameters that the driver reads.
    pub(crate) url: String,
    /// The schema that it names in the way of other tools. The driver has no such parameter.
    pub(crate) schema: Option<String>,
    /// The parameters that name a file, each with its path.
    pub(crate) files: Vec<(String, String)>,
    /// The names of the parameters that have no effect.
    pub(crate) ignored: Vec<String>,
}

impl PostgresUrl {
    pub(crate) const FORM: &str = "not a valid URL; expected \
        postgres://USER:PASSWORD@HOST:PORT/DATABASE, with special characters percent-encoded";

    /// No error quotes the URL, or a value from it.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        const ONE_HOST: &str = "it lists several hosts; give one, such as a name or a proxy that \
            leads to the primary";
        let text = text.trim();
        let authority = text.split(['/', '?']).nth(2).unwrap_or_default();
        let has_stray_at = text.matches('@').count() > authority.matches('@').count();
        if !has_stray_at && authority.rsplit('@').next().is_some_and(|hosts| hosts.contains(',')) {
            return Err(ONE_HOST.to_owned());
        }
        let mut url = Url::parse(text).map_err(|_| Self::FORM)?;
        let parameters: Vec<_> = url.query_pairs().into_owned().collect();
        // These are signs of a password with `/`, `?` or `#` in it, which would pass for a host.
        if url.fragment().is_some()
            || url.path().contains('@')
            || parameters.iter().any(|(name, _)| name.contains('@'))
        {
            return Err(Self::FORM.to_owned());
        }

        let mut parsed = Self::default();
        url.set_query(None);
        for (name, value) in parameters {
            match name.as_str() {
                "host" | "hostaddr" | "port" if value.contains(',') => {
                    return Err(ONE_HOST.to_owned());
                }
                "port" if value.parse::<u16>().is_err() => {
                    return Err("the parameter `port` must be a number up to 65535".to_owned());
                }
                "sslmode" | "ssl-mode" if !SSL_MODES.contains(&&*value.to_lowercase()) => {
                    return Err(format!(
                        "the parameter `{name}` must be one of {}; `require` encrypts without \
                         verifying the server",
                        SSL_MODES.join(", ")
                    ));
                }
                "sslrootcert" if value == "system" => {
                    return Err(
                        "the parameter `sslrootcert` must be a file, not `system`; without it, \
                        `sslmode=verify-full` trusts the public roots"
                            .to_owned(),
                    );
                }
                "schema" | "currentSchema" | "search_path" => {
                    parsed.schema = Some(value);
                    continue;
                }
                "host" | "port" | "sslmode" | "ssl-mode" => {}
                _ if FILES.contains(&&*name) => parsed.files.push((name.clone(), value.clone())),
                _ if KNOWN.contains(&&*name)
                    || (name.starts_with("options[") && name.ends_with(']')) => {}
                _ => {
                    parsed.ignored.push(name);
                    continue;
                }
            }
            url.query_pairs_mut().append_pair(&name, &value);
        }
        Ok(Self { url: url.into(), ..parsed })
    }
}
