package ranks_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/lockstep-go/lockstep/internal/ranks"
)

func TestName(t *testing.T) {
	assert.Equal(t, "no rank", ranks.Name(nil))
	assert.Equal(t, "rank 7", ranks.Name([]int{7}))
	assert.Equal(t, "rank 0, rank 1 and rank 2", ranks.Name(ranks.All(3)))
	assert.Regexp(t, `^rank 0, .*, rank 15 and 984 more$`, ranks.Name(ranks.All(1000)))
}
