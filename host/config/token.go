package config

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/postern-project/postern/host/textfile"
	"github.com/postern-project/postern/host/token"
)

const maxTokenFileSize = 64 << 10

func (c *Config) readTokens() []error {
	faults := []error{c.readToken("token", &c.Token, c.TokenFile), c.readToken("agent-token", &c.AgentToken, c.AgentTokenFile)}
	server, _ := token.Parse(c.Token)
	agent, _ := token.Parse(c.AgentToken)
	if token.Equal(server.Password, agent.Password) {
		c.warnf("agent-token is the same as token, so any node could join as a server; choose another")
	}
	return faults
}

// readToken settles a token key against its file: the higher layer wins, and
// within one layer the file.
func (c *Config) readToken(key string, secret *string, path string) error {
	about := c.given[key].At.about(key)
	if at := c.given[key+"-file"].At; path != "" && at.Layer >= c.given[key].At.Layer {
		about = at.about(key + "-file")
		text, err := ReadTokenFile(path)
		if _, unopened := errors.AsType[*fs.PathError](err); unopened && c.source.elsewhere {
			c.warnf("%s: %v; it must be there at start", about, err)
			return nil
		} else if unopened {
			return fmt.Errorf("%s: %w; copy the token there, or correct the path", about, err)
		} else if err != nil {
			return fmt.Errorf("%s: %w", about, err)
		}
		if *secret != "" && *secret != text {
			c.warnf("%s is ignored: %s-file is set too", c.given[key].At.about(key), key)
		}
		*secret = text
	}
	if *secret == "" {
		return nil
	}
	if _, err := token.Parse(*secret); err != nil {
		return fmt.Errorf("%s: %w", about, err)
	}
	return nil
}

// ReadTokenFile returns the one token in a file, without the blank lines,
// comment lines, indentation or quotes around it.
func ReadTokenFile(path string) (string, error) {
	text, err := textfile.Read(path, maxTokenFileSize)
	if err != nil {
		return "", err
	}
	secret, err := parseTokenFile(string(text))
	if err != nil {
		return "", fmt.Errorf("%s %w", path, err)
	}
	return secret, nil
}

func parseTokenFile(text string) (string, error) {
	var lines []string
	text = strings.TrimSpace(text)
	for line := range strings.Lines(text) {
		// A file of one line is a token, even if it starts with #.
		if line = strings.TrimSpace(line); line != "" && (line[0] != '#' || line == text) {
			lines = append(lines, line)
		}
	}
	if len(lines) > 1 {
		return "", fmt.Errorf("has %d lines of text; it must hold one token on one line", len(lines))
	}
	secret := strings.Join(lines, "")
	if last := len(secret) - 1; last > 0 && secret[0] == secret[last] && (secret[0] == '"' || secret[0] == '\'') {
		secret = strings.TrimSpace(secret[1:last])
	}
	if secret == "" {
		return "", errors.New("is empty; put the token in it")
	}
	return secret, nil
}
