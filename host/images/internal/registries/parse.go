package registries

import (
	"bytes"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/textfile"
)

const (
	maxFileSize  = 1 << 20
	maxEntries   = 1000 // in each map
	maxEndpoints = 16   // of one registry
)

var (
	bareStar = regexp.MustCompile(`(?m)^ *\* *:`)
	// reference follows regexp.Expand.
	reference = regexp.MustCompile(`\$(\$|\w+|\{\w+\})`)
)

// Read returns the first fault as path:line and a cause, which never repeats a credential.
func Read(path string) (*File, error) {
	text, err := textfile.Read(path, maxFileSize)
	if err != nil {
		return nil, err
	}
	return Parse(path, text)
}

// Parse is Read for decoded text. It still reads the TLS files that the text names.
func Parse(path string, text []byte) (*File, error) {
	documents, err := textfile.ParseYAML(path, text)
	if at := bareStar.FindIndex(text); err != nil && at != nil {
		return nil, fmt.Errorf(`%s:%d: write the star in quotes, as "*":`, path, 1+bytes.Count(text[:at[0]], []byte("\n")))
	}
	f := &File{mirrors: map[string][]Endpoint{}, configs: map[string]Access{}, lines: map[string]int{}}
	switch {
	case err != nil:
		return nil, err
	case len(documents) == 0:
		return f, nil
	case len(documents) > 1:
		return nil, fmt.Errorf("%s:%d: a second document begins; remove the --- and join the two", path, documents[1].Line)
	}
	top, err := value{file: path, line: documents[0].Line, node: documents[0]}.fields("mirrors", "configs")
	if err == nil {
		err = readHosts(f, top["mirrors"], f.mirrors, f.readMirror)
	}
	if err == nil {
		err = readHosts(f, top["configs"], f.configs, f.readConfig)
	}
	if err != nil {
		return nil, err
	}
	return f, nil
}

func readHosts[T any](f *File, section value, into map[string]T, read func(value) (T, error)) error {
	entries, err := section.entries("one key for each registry")
	if err != nil {
		return err
	}
	if len(entries) > maxEntries {
		return section.errorf("%s has more than the limit of %d entries", section.key, maxEntries)
	}
	for _, e := range entries {
		name := strings.ToLower(e.key)
		switch _, repeated := into[name]; {
		case slices.Contains([]string{"endpoint", "rewrite", "auth", "tls", "configs", "mirrors"}, name):
			return e.errorf("%s stands where a registry's name belongs; check the indentation", name)
		case name != Any && !IsHost(name):
			return e.errorf(`a key under %s is a host such as registry.example.com:5000, with no scheme and no path, or "*"`, section.key)
		case repeated:
			return e.errorf("%s is listed twice; keep one of the two", name)
		}
		if into[name], err = read(e); err != nil {
			return err
		}
		f.list(e.line, e.key, name)
	}
	return nil
}

func (f *File) list(line int, names ...string) {
	for _, name := range names {
		if f.lines[name] == 0 {
			f.lines[name] = line
		}
	}
}

func (f *File) readMirror(entry value) (endpoints []Endpoint, _ error) {
	fields, err := entry.fields("endpoint", "rewrite")
	if err != nil {
		return nil, err
	}
	rewrites, err := readRewrites(fields["rewrite"])
	if err != nil {
		return nil, err
	}
	for _, item := range fields["endpoint"].items() {
		if len(endpoints) == maxEndpoints {
			return nil, item.errorf("a registry takes at most %d endpoints", maxEndpoints)
		}
		u, err := readURL(item)
		if err != nil {
			return nil, err
		}
		endpoints = append(endpoints, Endpoint{URL: u, Rewrites: rewrites})
	}
	if len(rewrites) > 0 && len(endpoints) == 0 {
		f.Warnings = append(f.Warnings, fields["rewrite"].errorf("rewrite has no effect, since it applies only to endpoints and %s has none", entry.key).Error())
	}
	return endpoints, nil
}

func readURL(item value) (*url.URL, error) {
	text, err := item.text()
	if err != nil {
		return nil, err
	}
	if text = strings.TrimSpace(text); !strings.Contains(text, "://") {
		text = "//" + text
	}
	u, err := url.Parse(text)
	switch {
	case strings.Contains(text, "@"):
		return nil, item.errorf("an endpoint takes no login; put that under configs, as auth")
	case err != nil || !IsHost(u.Host) || strings.ContainsAny(text, "?#, \t") || !slices.Contains([]string{"", "http", "https"}, u.Scheme):
		return nil, item.errorf("an endpoint is one URL such as https://registry.example.com:5000")
	case u.Scheme == "":
		u.Scheme = defaultScheme(u)
	}
	if u.Path, u.RawPath = strings.TrimRight(u.Path, "/"), ""; u.Path == "" {
		u.Path = "/v2"
	}
	return u, nil
}

func readRewrites(section value) (rewrites []Rewrite, _ error) {
	entries, err := section.entries("lines of PATTERN: REPLACEMENT")
	if err != nil {
		return nil, err
	}
	if len(entries) > maxEntries {
		return nil, section.errorf("rewrite has more than the limit of %d entries", maxEntries)
	}
	for _, e := range entries {
		pattern, err := regexp.Compile(e.key)
		if err != nil {
			return nil, e.errorf("%s", plaintext.Line(err.Error(), 200))
		}
		replacement, err := e.text()
		if err != nil {
			return nil, err
		}
		// Go puts nothing in the place of an unknown group, which would name another repository.
		for _, match := range reference.FindAllStringSubmatch(replacement, -1) {
			group := strings.Trim(match[1], "{}")
			if number, err := strconv.Atoi(group); group != "$" && pattern.SubexpIndex(group) < 0 && (err != nil || number > pattern.NumSubexp()) {
				return nil, e.errorf("the pattern has no group %.40s; before a letter, digit or underscore write ${1} for $1", match[0])
			}
		}
		if strings.Contains(replacement, `\`) {
			return nil, e.errorf(`a replacement takes no backslash; write $1 for \1`)
		}
		rewrites = append(rewrites, Rewrite{pattern, replacement})
	}
	return rewrites, nil
}
