package pg_test

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-go/lockstep/pg"
)

func TestDTypesAreNamesInJSON(t *testing.T) {
	types := []pg.DType{pg.Float32, pg.BFloat16, pg.Complex128, 0, 255}
	text, err := json.Marshal(types)
	require.NoError(t, err)
	assert.JSONEq(t, `["float32", "bfloat16", "complex128", "DType(0)", "DType(255)"]`, string(text))
	var back []pg.DType
	require.NoError(t, json.Unmarshal(text, &back))
	assert.Equal(t, types, back)

	kept := pg.Int8
	for _, name := range []string{"", "float", "1"} {
		assert.ErrorIs(t, kept.UnmarshalText([]byte(name)), pg.ErrInvalid, name)
	}
	assert.Equal(t, pg.Int8, kept)
}
