package config

import (
	"regexp"
	"strings"
)

// Redacted stands for each secret in whatever is shown.
const Redacted = "********"

var (
	secretArg = regexp.MustCompile(`(?i)^([^=]*(token|passw|secret|credential|access[-_]key|api[-_]?key)[^=]*=).*`)
	urlUser   = regexp.MustCompile(`(://)[^/\s]*@`)
)

// Setting is a key that the user gave, with its secrets redacted.
type Setting struct {
	Key    string   `json:"key"`
	Values []string `json:"values"`
	Source string   `json:"source"` // FILE:LINE, a variable or a flag
}

// Settings lists the keys in force that the user gave, except policies, in the
// order of the reference.
func (c *Config) Settings() []Setting {
	settings := []Setting{}
	for _, k := range keys {
		given, ok := c.given[k.name]
		if !ok {
			continue
		}
		s := Setting{Key: k.name, Source: given.At.String()}
		for _, v := range given.Values {
			s.Values = append(s.Values, c.redact(k, v.Text))
		}
		settings = append(settings, s)
	}
	return settings
}

// EffectiveArgs returns the role and then a flag and a value for each value in
// Settings: the command line that would configure this process alone.
func (c *Config) EffectiveArgs() []string {
	args := []string{string(c.Role)}
	for _, s := range c.Settings() {
		for _, text := range s.Values {
			args = append(args, "--"+s.Key, text)
		}
	}
	return args
}

// EffectiveEnv returns the POSTERN_* variables that set a key, redacted.
func (c *Config) EffectiveEnv() map[string]string {
	env := map[string]string{}
	for name, text := range c.env {
		k := keyByName[name]
		texts := k.variableTexts(text)
		for i := range texts {
			texts[i] = c.redact(k, texts[i])
		}
		env[variableName(name)] = strings.Join(texts, ",")
	}
	return env
}

func (c *Config) redact(k *key, text string) string {
	if k.secret {
		return Redacted
	}
	// A short token could be any word, so only a long one is looked for in other values.
	const telling = 12
	for _, secret := range []string{c.Token, c.AgentToken, c.EtcdS3SecretKey, c.EtcdS3SessionToken} {
		if len(secret) >= telling {
			text = strings.ReplaceAll(text, secret, Redacted)
		}
	}
	if k.kind == "arg" {
		text = secretArg.ReplaceAllString(text, "${1}"+Redacted)
	}
	return urlUser.ReplaceAllString(text, "${1}"+Redacted+"@")
}
