package config

import (
	"encoding/json"
	"regexp"
	"strings"
)

const configVariable = envPrefix + "CONFIG"

// serviceLink matches what a kubelet puts in each pod's environment for a
// Service whose name starts with "postern".
var serviceLink = regexp.MustCompile(`^[^=]*(_SERVICE_HOST=|_SERVICE_PORT[_=]|_PORT_\d+_(TCP|UDP|SCTP)[_=]|_PORT=(tcp|udp|sctp)://)`)

// variableLayer reads POSTERN_*. An unknown variable is only a warning, as an
// environment is shared with other programs.
func (c *Config) variableLayer() tree {
	layer := tree{}
	c.env = map[string]string{}
	for _, entry := range c.source.environ {
		variable, text, _ := strings.Cut(entry, "=")
		if strings.TrimSpace(text) == "" || serviceLink.MatchString(entry) {
			continue
		}
		name := strings.ToLower(strings.ReplaceAll(strings.TrimPrefix(variable, envPrefix), "_", "-"))
		at := origin{Layer: layerVariable, Name: variable}
		k, ours := keyByName[name]
		_, lacked := lacking[name]
		switch {
		case name == policiesKey:
			c.warnf("%s is ignored: policies can be set only in a file", variable)
		case ours:
			layer[name] = newSetting(at, k.variableTexts(text)...)
			c.env[name] = text
		case lacked:
			layer[name] = newSetting(at, text)
		case name == "url":
			c.warnf("%s is ignored; did you mean %s?", variable, variableName("server"))
		default:
			c.warnf("%s is ignored: it names no key; did you mean %s?", quote(variable), variableName(NearestKey(name)))
		}
	}
	return layer
}

// variableTexts takes a JSON array for a list whose values may hold commas.
func (k *key) variableTexts(text string) []string {
	var texts []string
	if k.isList() && json.Unmarshal([]byte(text), &texts) == nil {
		return texts
	}
	return []string{text}
}
