// Package support writes a support bundle: what is needed to find a fault on one host, with no secret in it.
package support

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/textfile"
	"github.com/postern-project/postern/host/token"
)

const (
	// secretName ends the name of a key, a flag or a variable whose value is a secret.
	secretName = `(?i:token|passw(?:or)?d|secret|credentials?|\bauth|signature|(?:access|secret|api|private)[-_]?key(?:[-_]?id)?|key-data)`
	// Anything shorter would be found in every line.
	shortestSecret = 4
)

var (
	endsInSecretName = regexp.MustCompile(secretName + `$`)
	// assignedLine is for files, where a value may hold spaces and quotes.
	assignedLine = regexp.MustCompile(`(?m)` + secretName + `["']?[ \t]*[:=][ \t]*(.+?)(?:[ \t]+#.*)?\r?$`)
	urlUser      = regexp.MustCompile(`://([^/\s"]+)@`)
	// In each of the shapes, the first group that matches is the secret.
	shapes = []*regexp.Regexp{
		regexp.MustCompile(`-----BEGIN [A-Z ]*PRIVATE KEY-----((?:[A-Za-z0-9+/=\s|]|\\+[nr])+)`),
		// What is left of a key whose start was cut off.
		regexp.MustCompile(`(?m)^((?:[A-Za-z0-9+/=]+\r?\n)+)-----END [A-Z ]*PRIVATE KEY`),
		regexp.MustCompile(`(LS0tLS1CRUdJTi[A-Za-z0-9+/=]+)`), // the base64 of PEM
		regexp.MustCompile(`(eyJ[\w-]+\.[\w-]+\.[\w-]+)`),     // a JSON web token
		regexp.MustCompile(`K10[0-9a-fA-F]{64}::([^\s"'\\]+)`),
		regexp.MustCompile(`B(?:earer|asic) ([\w+/=.~-]{8,})`),
		// The kubelet prints the whole of a container that fails to start.
		regexp.MustCompile(`EnvVar\{Name:[^,]*,Value:(.*?),ValueFrom:`),
		urlUser,
		regexp.MustCompile(secretName + `\\?["']?[ \t]*[:=][ \t]*(?:"((?:[^"\\\n]|\\.)*)"|\\"(.*?)\\"|'([^'\n]*)'|([^\s"'\\{\[][^\s"'\\]*))`),
	}
)

// A redactor hides the secrets that it was told of, and any text that has the shape of one.
type redactor struct{ known map[string]bool }

func newRedactor() *redactor { return &redactor{map[string]bool{}} }

// add takes one secret, in each form in which a program might print it.
func (r *redactor) add(secret string) {
	secret = strings.TrimSpace(secret)
	if _, err := strconv.ParseBool(secret); len(secret) < shortestSecret || err == nil {
		return
	}
	if full, err := token.Parse(secret); err == nil && full.Password != secret {
		r.add(full.Password)
		return
	}
	quoted, _ := json.Marshal(secret)
	for _, form := range []string{
		secret, string(quoted[1 : len(quoted)-1]), strings.TrimSuffix(strconv.Quote(secret)[1:], `"`),
		url.QueryEscape(secret), base64.RawStdEncoding.EncodeToString([]byte(secret)),
	} {
		r.known[form] = true
	}
}

// addNamed takes the value of a key, a flag or a variable, if it is a secret or holds one.
func (r *redactor) addNamed(name, value string) {
	if endsInSecretName.MatchString(name) {
		r.add(value)
		// A registry's auth is the base64 of user:password.
		if decoded, err := base64.StdEncoding.DecodeString(value); err == nil {
			_, password, _ := strings.Cut(string(decoded), ":")
			r.add(password)
		}
	}
	r.addLines(value)
}

// addLines takes the secrets that text assigns, and the passwords of its URLs.
func (r *redactor) addLines(text string) {
	for _, match := range assignedLine.FindAllStringSubmatch(text, -1) {
		r.add(strings.Trim(match[1], `"',`))
	}
	for _, match := range urlUser.FindAllStringSubmatch(text, -1) {
		_, password, _ := strings.Cut(match[1], ":")
		plain, _ := url.PathUnescape(password)
		r.add(password)
		r.add(plain)
	}
}

// addFile reads by lines too, since the file may be the one with the fault.
func (r *redactor) addFile(text []byte) {
	r.addLines(string(text))
	documents, _ := textfile.ParseYAML("", text)
	for nodes := documents; len(nodes) > 0; nodes = nodes[1:] {
		node := nodes[0]
		for i := 0; node.Kind == yaml.MappingNode && i+1 < len(node.Content); i += 2 {
			value := cmp.Or(node.Content[i+1].Alias, node.Content[i+1])
			r.addNamed(node.Content[i].Value, value.Value)
		}
		nodes = append(nodes, node.Content...)
	}
}

func (r *redactor) redact(text string) string {
	// The longest go first, since one secret may hold another. All go before the shapes, which may match part of one.
	for _, secret := range slices.SortedFunc(maps.Keys(r.known), func(a, b string) int { return len(b) - len(a) }) {
		text = strings.ReplaceAll(text, secret, config.Redacted)
	}
	for _, shape := range shapes {
		var out strings.Builder
		done := 0
		for _, at := range shape.FindAllStringSubmatchIndex(text, -1) {
			group := 2 + slices.IndexFunc(at[2:], func(i int) bool { return i >= 0 })
			out.WriteString(text[done:at[group]] + config.Redacted)
			done = at[group+1]
		}
		text = out.String() + text[done:]
	}
	return text
}
